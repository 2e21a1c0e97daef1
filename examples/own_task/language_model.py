"""A small language model on sentences of unequal length, with a perplexity in which every token weighs the same.

horovodrun -np 2 python examples/own_task/language_model.py
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from hvdtrain import Mean, TrainConfig, Trainer

PAD, WORDS = 0, 20


def sentences(count, seed):
    """A made-up language, in which a word is followed by one of the next two."""
    chance, made = random.Random(seed), []
    for _ in range(count):
        words = [chance.randrange(WORDS)]
        while len(words) < 2 or chance.random() < 0.85:
            words.append((words[-1] + chance.choice([1, 2])) % WORDS)
        made.append(torch.tensor(words) + 1)
    return made


def collate(batch):
    tokens = pad_sequence(batch, batch_first=True, padding_value=PAD)
    return {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS + 1, 32), nn.Linear(32, WORDS + 1)
        self.memory = nn.GRU(32, 32, batch_first=True)

    def forward(self, tokens):
        return self.head(self.memory(self.embedding(tokens))[0])


def step(model, batch):
    """Returns the mean loss, and each real token's own loss as the outputs for the metrics."""
    is_real = batch["labels"] != PAD
    losses = F.cross_entropy(model(batch["tokens"])[is_real], batch["labels"][is_real], reduction="none")
    return losses.mean(), losses


if __name__ == "__main__":
    torch.manual_seed(0)
    config = TrainConfig(
        epochs=4,
        batch_size=16,
        global_batch_size=48,  # fixed, so that any number of workers makes the same run
        optimizer="adamw",
        lr=0.02,
        best_metric="perplexity",
        best_mode="min",
        output="runs/language-model",
    )
    trainer = Trainer(
        config,
        model=Model(),
        train_data=sentences(500, seed=0),
        val_data=sentences(101, seed=1),
        test_data=sentences(101, seed=2),
        collate=collate,
        step=step,
        metrics={"perplexity": Mean(lambda losses, _labels: losses, then=math.exp)},
    )
    result = trainer.fit()
    if trainer.rank == 0:
        print(f"The best epoch's test perplexity is {result.test.metrics['perplexity']:.4f}; 2 is the least possible.")
