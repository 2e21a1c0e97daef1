"""How long ResNet-50's training stands still at an epoch's end, apart from the validation's own batches.

    horovodrun -np 2 python -m benchmarks.epoch_end

The pause has two parts: from the last step's end to the first validation batch, and from the last validation batch to
the next epoch's first forward pass. Each epoch is long enough for its checkpoint to be written before the next.
"""

import statistics
import tempfile
import time

import torch
import torchvision

from hvdtrain import Callback, TrainConfig, Trainer, gather

EPOCHS, BATCH, SIDE, STEPS, VAL_BATCHES = 8, 4, 128, 5, 4


class Pauses(Callback):
    def __init__(self, model):
        self.seconds, self._since, self._validating, self._before = [], None, False, 0.0
        model.register_forward_pre_hook(self._begin)
        model.register_forward_hook(self._end)

    def on_step(self, trainer):
        self._since = time.perf_counter()

    def _begin(self, model, _):
        if self._since and model.training == self._validating:
            waited = time.perf_counter() - self._since
            if self._validating:
                self.seconds.append(self._before + waited)
            self._before, self._validating = waited, not model.training

    def _end(self, *_):
        if self._validating:
            self._since = time.perf_counter()


def images(batches):
    count = 2 * BATCH * batches
    return torch.utils.data.TensorDataset(torch.randn(count, 3, SIDE, SIDE), torch.arange(count))


def main():
    torch.manual_seed(0)
    model = torchvision.models.resnet50()
    pauses = Pauses(model)
    with tempfile.TemporaryDirectory() as folder:
        config = TrainConfig(batch_size=BATCH, epochs=EPOCHS, lr=0.001, channels_last=True, output=folder)
        trainer = Trainer(
            config, model=model, train_data=images(STEPS), val_data=images(VAL_BATCHES), callbacks=[pauses]
        )
        trainer.fit()
    # A worker whose validation ends early waits for the other's, so the shorter pause is the one that counts.
    first, *later = (1000 * min(both) for both in zip(*gather([pauses.seconds]), strict=True))
    if trainer.rank == 0:
        print(f"{statistics.median(later):.0f} ms ({min(later):.0f}-{max(later):.0f}), and {first:.0f} the first time")


if __name__ == "__main__":
    main()
