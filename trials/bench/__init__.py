"""Timing loaders and steps, and calibrating the clock."""
