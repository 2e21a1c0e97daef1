"""Tells what family of network a model belongs to from its layers, so that it works for a user's own model too."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def is_batchnorm_network(model: nn.Module) -> bool:
    """Returns whether BatchNorm is the model's main normalisation, as in ResNets, EfficientNets and MobileNets.

    Transformers, ConvNeXt and networks without any normalisation are not. Nor are hybrids such as MobileViT.
    """
    batch_norms = sum(isinstance(module, _BatchNorm) for module in model.modules())
    layer_norms = sum(isinstance(module, nn.LayerNorm) for module in model.modules())
    return batch_norms > 1 and layer_norms <= 1  # one layer of the other kind may belong to the head
