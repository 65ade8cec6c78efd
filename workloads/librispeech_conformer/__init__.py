"""Speech recognition with a Conformer."""
