"""The network of `--recipe speedrun`, after airbench's (Jordan, arXiv 2404.00498), with pooling moved forward."""

from collections import OrderedDict

from torch import Tensor, nn

PATCH = 2
_LEAST_FILTERS = 16  # CPUs and GPUs are no faster with fewer
_FEATURE_SCALE = 0.5  # a maximum over the image is large, and the head would start with too large steps


class _MaxOverImage(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.amax((2, 3)) * _FEATURE_SCALE


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def speed_cnn(num_classes: int, channels: int = 3, width: int = 32, depth: int = 3) -> nn.Module:
    """Builds three stages with `width`, twice and four times as many channels, and `depth` convolutions among them.

    The layer before them has two filters for each value in its patch, so that --whiten loses nothing.
    """
    if width < 1 or depth < 3:
        raise ValueError("its width must be at least 1, and its depth at least 3")
    before = max(_LEAST_FILTERS, 2 * channels * PATCH**2)
    layers: list[nn.Module] = [nn.Conv2d(channels, before, PATCH), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    # A fourth convolution goes to the second stage, a fifth to the first, and a sixth to the third.
    for stage, count in enumerate([(depth + 1) // 3, (depth + 2) // 3, depth // 3]):
        if stage:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        for _ in range(count):
            layers += _convolution(before, width * 2**stage)
            before = width * 2**stage
    head = nn.Sequential(_MaxOverImage(), nn.Linear(4 * width, num_classes))
    return nn.Sequential(OrderedDict(features=nn.Sequential(*layers), classifier=head))
