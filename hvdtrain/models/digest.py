"""Computes a short hash of a model's exact weights and buffers, whatever their device and memory format."""

import hashlib

import torch
from torch import Tensor, nn

from hvdtrain.system import heartbeat


def model_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(model.state_dict().items()):
        if isinstance(value, Tensor):
            plain = (value.dequantize() if value.is_quantized else value.to_dense()).cpu().contiguous().view(-1)
            digest.update(f"{name} {value.dtype} {list(value.shape)}\n".encode())
            digest.update(plain.view(torch.uint8).numpy().data if len(plain) else b"")
            heartbeat.beat()
    return digest.hexdigest()[:16]
