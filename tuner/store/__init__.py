"""The formats on disk: lookup files, run folders and the binary cache."""
