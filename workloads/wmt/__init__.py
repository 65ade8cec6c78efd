"""German to English translation with a Transformer."""
