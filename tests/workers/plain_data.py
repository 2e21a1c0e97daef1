"""Three workers exchange all kinds of values. Each leaves the file `passed<R>` if all arrived as they should."""

import collections
import dataclasses
import os
import pickle
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

import hvdtrain
from hvdtrain.cluster.start import connect
from hvdtrain.cluster.team import Team


class Planted:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def exchange(team, rank):
    @dataclasses.dataclass
    class Row:  # which is in no module, and of which worker 0 has none
        name: str
        score: np.float32

    rows = hvdtrain.gather([Row(f"r{rank}", np.float32(rank))] * rank)
    assert rows == [Row("r1", 1), Row("r2", 2), Row("r2", 2)]

    def leaders_own():
        mapping = collections.UserDict(first=torch.ones(2), inner=Row("x", torch.full([3], 2.0)))
        return collections.namedtuple("Found", "mapping last")(mapping, torch.arange(4))

    found = team.lead(leaders_own)
    tensors = found.mapping["first"], found.mapping["inner"].score, found.last
    assert [tensor.tolist() for tensor in tensors] == [[1, 1], [2, 2, 2], [0, 1, 2, 3]]
    assert team.gather(b"x" * 100_000 * rank) == [b"x" * 100_000 * other for other in range(3)]

    for send in (team.gather, lambda mine: hvdtrain.gather([mine])):
        with pytest.raises(hvdtrain.InputError, match=r"Worker 1 has a value that it cannot send.*Planted"):
            send(Planted() if rank == 1 else 0)


def validate():
    from transformers.cache_utils import DynamicCache
    from transformers.modeling_outputs import CausalLMOutputWithPast

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            return CausalLMOutputWithPast(logits=super().forward(inputs), past_key_values=DynamicCache())

    torch.manual_seed(0)
    model, inputs, targets = Model(4, 3), torch.randn(10, 4), torch.randint(3, (10,))
    data = torch.utils.data.TensorDataset(inputs, targets)
    config = hvdtrain.TrainConfig(batch_size=2, epochs=1, loader_workers=0, device="cpu", output="run")
    metrics = {"margin": lambda outputs, labels: outputs["logits"][range(10), labels].sum()}
    trainer = hvdtrain.Trainer(config, model=model, train_data=data, val_data=data, metrics=metrics)
    margin = trainer.fit().validation.custom["margin"]
    logits = model(inputs).logits.detach()
    assert margin == pytest.approx(float(logits[range(10), targets].sum()), abs=1e-5)
    torch.testing.assert_close(trainer.predict(data)["logits"], logits)


def refuse(*_, **__):
    raise AssertionError("something was unpickled")


if __name__ == "__main__":
    cloudpickle.load = cloudpickle.loads = pickle.load = pickle.loads = refuse
    torch.distributed.distributed_c10d._unpickler = refuse
    cluster = connect()
    exchange(Team(cluster), cluster.rank)
    validate()
    Path(f"passed{cluster.rank}").touch()
