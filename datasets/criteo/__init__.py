"""Criteo's 1 TB click logs."""
