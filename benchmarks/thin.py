"""ResNet-50's graph and its 161 tensors, a few channels wide.

With next to no arithmetic, a step's time is the host's own work, which is what bounds a fast GPU.
"""

from torch import nn
from torchvision.models.resnet import Bottleneck

STEM, WIDTH, DEPTHS = 4, 2, (3, 4, 6, 3)


def resnet50(num_classes):
    out = WIDTH * Bottleneck.expansion
    net = nn.Sequential(nn.Conv2d(3, STEM, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(STEM), nn.ReLU())
    for stage, depth in enumerate(DEPTHS):
        channels = out if stage else STEM
        projection = nn.Sequential(nn.Conv2d(channels, out, 1, bias=False), nn.BatchNorm2d(out))
        net.append(Bottleneck(channels, WIDTH, downsample=projection))
        net.extend(Bottleneck(out, WIDTH) for _ in range(1, depth))
    return net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(out, num_classes)])
