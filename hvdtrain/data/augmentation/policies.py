"""What is known of an --auto-augment policy from its name."""

_TORCHVISIONS = ("none", "trivial", "rand", "imagenet", "augmix")


def is_timms(policy: str) -> bool:
    return policy not in _TORCHVISIONS


def replaces_color_jitter(policy: str) -> bool:
    """timm's do, except for DeiT III's, which has no colour operations of its own."""
    return is_timms(policy) and "3a" not in policy
