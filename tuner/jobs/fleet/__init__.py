"""Tuning a workload on every card of a Ray cluster."""
