"""A trial's folder: its paths, lock, fencing, syncing, result and migrations."""
