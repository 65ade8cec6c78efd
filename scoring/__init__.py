"""Records in, scores out: times, performance profiles and the report."""
