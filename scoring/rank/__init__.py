"""From trials to comparisons, times and scores."""
