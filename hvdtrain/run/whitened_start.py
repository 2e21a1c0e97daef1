"""Applies --whiten at the start of a run, from a sample of the training images as the model will see them."""

import numpy as np
import torch
from torch import nn

from hvdtrain.config.schema import TrainConfig, part
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.split import Data, Split
from hvdtrain.errors import InputError
from hvdtrain.models import whitening
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.run.request import Request
from hvdtrain.system import heartbeat, seeding

_IMAGES, _BATCH = 512, 32


def whiten(request: Request, config: TrainConfig, model: nn.Module, data: Data, prefetcher: Prefetcher) -> None:
    """Freezes the first convolution. In a run from scratch, rank 0 first fits it to the training images."""
    layer = whitening.first_convolution(model, part(config, Preprocessing).channel_count, config.arch)
    layer.requires_grad_(False)
    if config.weights or config.pretrained:
        request.notices.add("--whiten keeps the first convolution of the starting weights as it is, and frozen.")
    elif request.team.is_leader and not request.resumed:
        assert data.train
        _fit_to_sample(layer, data.train, prefetcher, config.seed)


@heartbeat.doing("working", "whitening the first layer")
def _fit_to_sample(layer: nn.Conv2d, train: Split, prefetcher: Prefetcher, seed: int) -> None:
    """Fits the layer to random images, or in a bucket to the first ones, which lie in few shards."""
    order = np.arange(len(train)) if train.cache else randomness.permutation(randomness.derive("whiten"), len(train))
    rows = order[:_IMAGES]
    seeds = randomness.sequence(randomness.derive("whiten", seed), range(len(rows)))
    requests = [BatchRequest(rows[n : n + _BATCH], seeds[n : n + _BATCH]) for n in range(0, len(rows), _BATCH)]
    with seeding.preserved():
        sample = [whitening.patches(layer, batch.inputs) for batch in prefetcher.batches(train, requests) if batch.size]
    if not sample:
        raise InputError("--whiten has found no readable training image. `hvdtrain check-data` says why.")
    whitening.fit(layer, torch.cat(sample))
