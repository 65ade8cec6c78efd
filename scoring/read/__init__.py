"""From files to trials."""
