"""LibriSpeech: read English, decoded and tokenised once."""
