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


def speed_cnn(num_classes: int, channels: int = 3, width: int = 32, depth: int = 1) -> nn.Module:
    """Builds three stages with `width`, twice and four times as many channels. The second has `depth` convolutions.

    The first layer has two filters for each value in its patch, which is the room that --whiten needs to lose nothing.
    """
    if width < 1 or depth < 1:
        raise ValueError("its width and its depth must be at least 1")
    filters = max(_LEAST_FILTERS, 2 * channels * PATCH**2)
    layers: list[nn.Module] = [nn.Conv2d(channels, filters, PATCH), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    layers += [*_convolution(filters, width), nn.MaxPool2d(2, ceil_mode=True), *_convolution(width, 2 * width)]
    for _ in range(depth - 1):
        layers += _convolution(2 * width, 2 * width)
    layers += [nn.MaxPool2d(2, ceil_mode=True), *_convolution(2 * width, 4 * width)]
    head = nn.Sequential(_MaxOverImage(), nn.Linear(4 * width, num_classes))
    return nn.Sequential(OrderedDict(features=nn.Sequential(*layers), classifier=head))
