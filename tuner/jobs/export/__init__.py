"""Lookup files as C++, for programs that have no Python. The templates are in kernels/export."""
