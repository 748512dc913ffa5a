"""Tuning a whole program: the [command] table of a search space."""
