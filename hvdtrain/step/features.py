"""Serves a frozen backbone's stored features in place of a split's images, so that a step runs the head alone."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvdtrain.data.split import Batch, Split
from hvdtrain.plan.steps import BatchRequest


class Features(NamedTuple):
    """The inputs of a batch that has been through the backbone, with the layer that turns them into scores."""

    values: Tensor
    head: nn.Module


@dataclass(eq=False)
class FeatureSplit(Split):
    """A split of images that is read from memory, as the features that the model's head gets for each of them."""

    images: Split
    head: nn.Module
    features: Tensor  # a row for each image, of zeros if it is unreadable
    labels: Tensor
    unreadable: dict[int, str]  # what is wrong, by the image's index

    def __len__(self) -> int:
        return len(self.images)

    def load(self, request: BatchRequest) -> Batch:
        indices = request.indices.tolist()
        skipped = {place: self.unreadable[index] for place, index in enumerate(indices) if index in self.unreadable}
        rows = [index for index in indices if index not in self.unreadable]
        return Batch(self.features[rows], self.labels[rows], len(rows), tuple(skipped.values()), tuple(skipped))

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        batch = super().to_device(batch, device)
        return batch._replace(inputs=Features(batch.inputs, self.head))

    def fingerprint(self) -> str:
        return self.images.fingerprint()

    def name(self, index: int) -> str:
        return self.images.name(index)

    def unique_name(self, index: int) -> str:
        return self.images.unique_name(index)

    def thumbnail(self, index: int, side: int) -> Any:
        return self.images.thumbnail(index, side)
