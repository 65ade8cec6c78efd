"""FineWeb-Edu's sample of ten billion tokens."""
