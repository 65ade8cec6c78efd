"""AdamW with Nesterov momentum: the benchmark's baseline. Its optimizer also serves AdamW."""
