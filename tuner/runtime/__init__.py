"""Serving calls: lookup, kernel, launch."""
