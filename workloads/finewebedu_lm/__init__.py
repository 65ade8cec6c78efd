"""Language modelling with a decoder-only transformer."""
