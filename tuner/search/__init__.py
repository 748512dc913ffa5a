"""Finds and proves the best candidate of a space. It knows nothing of attention."""
