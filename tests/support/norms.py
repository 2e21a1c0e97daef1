"""BatchNorm's running statistics on a cluster of threads, and a plain reference for them."""

import copy

import torch
from torch import nn

from hvdtrain.models.modes import replacing_forwards
from hvdtrain.step.batchnorm import RunningStatistics


class Norms(nn.Module):
    """Has a layer of each kind, and one that a pass calls as often as it is told."""

    def __init__(self):
        super().__init__()
        self.usual = nn.BatchNorm1d(2, momentum=0.3, dtype=torch.float64)
        self.plain_average = nn.BatchNorm1d(2, momentum=None, dtype=torch.float64)
        self.instance = nn.InstanceNorm1d(2, track_running_stats=True, dtype=torch.float64)
        self.repeated = nn.BatchNorm1d(2, momentum=0.2, dtype=torch.float64)

    def forward(self, x, repeats):
        self.usual(x)
        self.plain_average(2 * x)
        self.instance(x + 1)
        for repeat in range(repeats):
            self.repeated(x - repeat)


def micro_batch(seed, size=4, repeats=1):
    """Returns the arguments for one pass through `Norms`. Each seed has a mean and a variance of its own."""
    generator = torch.Generator().manual_seed(seed)
    return seed % 5 + (1 + seed % 3) * torch.randn(size, 2, 3, generator=generator, dtype=torch.float64), repeats


def share_of_step(one, micro_batches):
    return len(one[0]) / sum(len(images) for images, _ in micro_batches)


def plain_step(model, micro_batches):
    """Runs each micro-batch through its own copy of the model, and gives the model their buffers' weighted mean."""
    means = {name: 0 for name, _ in model.named_buffers()}
    for one in micro_batches:
        trial = copy.deepcopy(model)
        trial(*one)
        for name, buffer in trial.named_buffers():
            means[name] += share_of_step(one, micro_batches) * buffer.double()
    for name, buffer in model.named_buffers():
        buffer.copy_(means[name] if buffer.is_floating_point() else (means[name] - 1e-9).ceil())


class Worker:
    """Drives `RunningStatistics` as a training step does."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.model = Norms()
        self.statistics = RunningStatistics(self.model, cluster)
        self._forwards = self.statistics.counting({})

    def passes(self, micro_batches):
        """Takes all of the step's micro-batches, and runs this worker's."""
        if self.statistics.begin_step():
            self.statistics.merge()
            self.statistics.begin_step()
        for one in micro_batches[self.cluster.rank :: self.cluster.size]:
            share = share_of_step(one, micro_batches)
            with self.statistics.weighing(share, is_compiled=False), replacing_forwards(self._forwards):
                self.model(*one)

    def step(self, micro_batches):
        self.passes(micro_batches)
        self.statistics.end_step(is_exchanged=any(self.cluster.gather(self.statistics.has_new_pattern)))


def assert_same_buffers(model, reference):
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=1e-9)
