"""Listing, checking, merging and removing the entries of lookup files. None of it needs a GPU."""
