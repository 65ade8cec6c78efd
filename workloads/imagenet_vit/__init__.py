"""ViT-S/16 on ImageNet."""
