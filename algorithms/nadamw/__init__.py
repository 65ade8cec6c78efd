"""AdamW with Nesterov momentum: the benchmark's baseline. Its rule also serves AdamW."""
