"""Workloads that users define, outside this repository."""
