"""The embedded workload: a small MLP on 8x8 digits."""
