"""Tuning a workload on one machine: the request, its campaign, and a task for each problem."""
