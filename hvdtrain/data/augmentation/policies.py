"""Tells from the name of an --auto-augment policy whether it is timm's or torchvision's."""

_TORCHVISIONS = ("none", "trivial", "rand", "imagenet", "augmix")


def is_timms(policy: str) -> bool:
    return policy not in _TORCHVISIONS


def replaces_color_jitter(policy: str) -> bool:
    """Returns whether the policy turns --color-jitter off.

    timm's policies do, except DeiT III's 3-Augment, which has no colour jitter of its own.
    """
    return is_timms(policy) and "3a" not in policy
