"""Files, buckets, processes and the network."""
