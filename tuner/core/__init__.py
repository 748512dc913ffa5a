"""Plain values (problems, devices, spaces, workloads) and the reference."""
