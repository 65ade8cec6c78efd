"""Reconstructing undersampled knee scans with a U-Net."""
