"""Speech recognition with bidirectional LSTMs."""
