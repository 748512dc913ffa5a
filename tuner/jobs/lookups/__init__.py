"""Listing, checking and merging lookup files. None of it needs a GPU."""
