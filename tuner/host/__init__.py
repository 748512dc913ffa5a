"""What is installed on this machine, and what keeps it from tuning."""
