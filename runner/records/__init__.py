"""What a trial writes down: rows, results and trackers."""
