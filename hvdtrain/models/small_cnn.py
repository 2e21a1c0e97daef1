"""A network for small images that trains in minutes on a CPU."""

from collections import OrderedDict

from torch import nn

_WIDTHS = (16, 32, 64, 128)


def small_cnn(num_classes: int, channels: int = 3) -> nn.Module:
    layers: list[nn.Module] = []
    for block, (before, width) in enumerate(zip((channels, *_WIDTHS), _WIDTHS, strict=False), 1):
        layers.append(nn.Conv2d(before, width, 3, padding=1, bias=False))
        if block < len(_WIDTHS):  # pooling first leaves BatchNorm a quarter of the work
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    # Averaging keeps the head narrow. A wide one diverges at the rates that large batches call for.
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(_WIDTHS[-1], num_classes))
    return nn.Sequential(OrderedDict(features=nn.Sequential(*layers), classifier=head))
