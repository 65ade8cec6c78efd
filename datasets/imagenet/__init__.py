"""ImageNet-2012, and ImageNet-v2 as its test split."""
