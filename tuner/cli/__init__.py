"""The commands. They parse and print, nothing else."""
