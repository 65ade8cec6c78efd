"""Saving a trial's state, and putting it back."""
