"""Assembling one trial, and planning and pruning a sweep, without Ray."""
