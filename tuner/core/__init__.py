"""Plain values (problems, devices, spaces, workloads), reading users' files, and processes."""
