"""Schedule-Free AdamW, after Defazio et al., 2024."""
