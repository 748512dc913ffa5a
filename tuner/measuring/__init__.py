"""Checking and timing attention kernels in a disposable worker, which alone imports PyTorch."""
