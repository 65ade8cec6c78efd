"""WMT German to English: sentence pairs, tokenised once and packed into rows."""
