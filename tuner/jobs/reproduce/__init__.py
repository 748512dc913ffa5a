"""Measuring the claims of a run or a lookup file again."""
