"""What a machine can do, what is wrong with it, and the mends."""
