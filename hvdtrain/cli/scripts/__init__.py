"""Translates the flags of timm's, torchvision's, DeiT's and ConvNeXt's training scripts into hvdtrain's settings."""
