"""Models, losses and data sets built at random from awkward parts, and the plain loop that says what they must give."""

import copy
import random
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from hvdtrain import Callback, TrainConfig, Trainer
from hvdtrain.plan.steps import Plan, Progress

WIDTH, CLASSES, SIZE, GLOBAL_BATCH, EPOCHS, RATE = 6, 4, 36, 18, 3, 0.2


class Folding(nn.Linear):
    """Its adapter is a part of its weight for as long as it is in evaluation mode."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.weight.requires_grad_(False)
        self.left, self.right = nn.Parameter(torch.randn(WIDTH, 2) / 4), nn.Parameter(torch.randn(2, WIDTH) / 4)
        self.sign = 0

    def train(self, mode=True):
        wanted = int(not mode)
        self.weight.data += (wanted - self.sign) * (self.left @ self.right).detach()
        self.sign = wanted
        return super().train(mode)

    def forward(self, x):
        return (super().forward(x) + (1 - self.sign) * F.linear(x, self.left @ self.right)).tanh()


class Caching(nn.Linear):
    """In evaluation it computes its weight once, as LeViT does its attention biases."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if not self.training and self.cache is None:
            self.cache = self.weight.tanh()
        return F.linear(x, self.weight.tanh() if self.training else self.cache, self.bias)


class CachingInABuffer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("cache", torch.zeros(WIDTH, WIDTH))
        self.is_filled = False

    def train(self, mode=True):
        self.is_filled = False
        self.cache.zero_()
        return super().train(mode)

    def forward(self, x):
        if not (self.training or self.is_filled):
            self.cache.copy_(self.weight.sin())
            self.is_filled = True
        return F.linear(x, self.weight.sin() if self.training else self.cache, self.bias)


class KeepingItsNormFrozen(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
        self[1].running_mean.normal_()

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


class ShowingItsMode(nn.Linear):
    """It stands for dropout, whose draws a loop on whole batches could not share."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x).tanh() * (1.5 if self.training else 1)


def as_loaded():
    """A backbone as `from_pretrained` returns it."""
    return nn.Sequential(ShowingItsMode()).eval()


class Stem(nn.Conv2d):
    """It remembers its first input, and its `view` may rule out channels_last."""

    def __init__(self, views):
        super().__init__(2, WIDTH // 2, (2, 1))
        self.views, self.first_mode = views, None

    def forward(self, x):
        self.first_mode = self.training if self.first_mode is None else self.first_mode
        x = super().forward(x) * (1 if self.first_mode else -1)
        return x.view(len(x), -1) if self.views else x.flatten(1)


FREEZABLE = [Folding, KeepingItsNormFrozen, ShowingItsMode, as_loaded]
LAYERS = [*FREEZABLE, Caching, CachingInABuffer]
WEIGHTS = torch.tensor([0.2, 1.0, 5.0, 0.0])


def masked_error(scores, targets):
    chosen = targets == 2
    extra = F.mse_loss(scores[chosen], torch.ones_like(scores[chosen])) if chosen.any() else 0
    return F.cross_entropy(scores, targets) + 0.5 * extra


def in_place(scores, targets):
    loss = F.cross_entropy(scores, targets, weight=WEIGHTS)
    loss *= 0.5
    loss += F.cross_entropy(2 * scores, targets, ignore_index=0)
    return loss


def sample_by_sample(scores, targets):
    return torch.stack([F.cross_entropy(row, target) for row, target in zip(scores, targets, strict=True)]).mean()


def rescaled(scores, targets):
    chosen = targets != 1
    return (
        F.cross_entropy(scores[chosen], targets[chosen]) * chosen.float().mean() if chosen.any() else 0 * scores.sum()
    )


def in_a_table(scores, targets):
    parts = torch.zeros(2)
    parts[0] = F.cross_entropy(scores, targets, WEIGHTS)
    parts[1] += scores.square().mean()
    return parts.sum()


def deeply_supervised(scores, targets):
    return sum(F.cross_entropy(x.reshape(-1, 2), targets.reshape(-1)) for x in (scores, 2 * scores))


def given_weights(function, scores, targets):
    return function(scores, F.one_hot(targets, CLASSES).float(), weight=(1.0 + targets[:, None]).expand_as(scores))


# Each with the targets that it takes.
LOSSES = {
    "built in": (None, "classes"),
    "built in, some ignored": (None, "ignored"),
    "built in, a column": (None, "column"),
    "weighted": (nn.CrossEntropyLoss(WEIGHTS), "classes"),
    "weighted, smoothed, some ignored": (nn.CrossEntropyLoss(WEIGHTS + 1, label_smoothing=0.2), "ignored"),
    "one class ignored": (partial(F.cross_entropy, ignore_index=1), "classes"),
    "likelihood": (lambda s, t: F.nll_loss(s.log_softmax(1), t[:, 0], WEIGHTS), "column"),
    "two heads": (lambda s, t: F.cross_entropy(s, t, WEIGHTS) + 0.3 * F.cross_entropy(-s, t, WEIGHTS), "classes"),
    "with a penalty": (lambda s, t: F.cross_entropy(s, t, WEIGHTS) + 0.1 * s.square().mean(), "ignored"),
    "two divisors": (in_place, "classes"),
    "tokens": (lambda s, t: F.cross_entropy(s.reshape(-1, 2), t.reshape(-1)), "tokens"),
    "pixels": (lambda s, t: F.cross_entropy(s.view(-1, 2, 2), t) + s.sigmoid().mean(), "tokens"),
    "selected rows": (masked_error, "classes"),
    "rescaled by the user": (rescaled, "classes"),
    "in a table": (in_a_table, "classes"),
    "deeply supervised": (deeply_supervised, "tokens"),
    "sample by sample": (sample_by_sample, "classes"),
    "weighted squares": (partial(given_weights, F.mse_loss), "classes"),
    "weighted distances": (partial(given_weights, F.l1_loss), "classes"),
    "probabilities": (nn.CrossEntropyLoss(WEIGHTS), "probabilities"),
    "regression": (nn.SmoothL1Loss(), "probabilities"),
}


def targets_of(kind, count):
    classes = torch.arange(count) % CLASSES
    if kind == "tokens":
        return torch.randint(2, (count, 2)).masked_fill(torch.rand(count, 2) < 0.4, -100)
    return {
        "classes": classes,
        "column": classes[:, None],
        "ignored": classes.masked_fill(torch.rand(count) < 0.3, -100),
        "probabilities": torch.randn(count, CLASSES).softmax(1),
    }[kind]


@dataclass
class Program:
    model: nn.Module
    loss: object
    kind: str
    train: TensorDataset
    val: TensorDataset
    as_step: bool
    frozen_at: int  # the step after which a callback puts the last layer but one into evaluation mode
    peeks: bool  # whether a callback leaves the whole model in evaluation mode after each validation

    @classmethod
    def of(cls, seed):
        chance = random.Random(seed)
        torch.manual_seed(seed)
        layers = [kind() for kind in (*chance.choices(LAYERS, k=2), chance.choice(FREEZABLE))]
        model = nn.Sequential(Stem(chance.random() < 0.5), *layers, nn.Linear(WIDTH, CLASSES))
        loss, kind = list(LOSSES.values())[seed % len(LOSSES)]
        train, val = (TensorDataset(torch.randn(count, 2, 2, 2), targets_of(kind, count)) for count in (SIZE, 23))
        as_step = bool(loss) and chance.random() < 0.4
        return cls(model, loss, kind, train, val, as_step, chance.choice([0, 0, 1, 2, 3]), chance.random() < 0.3)

    def trainer(self, batch_size, output, **settings):
        program, model = self, copy.deepcopy(self.model)

        class Meddling(Callback):
            def on_step(self, trainer):
                if trainer.step == program.frozen_at:
                    trainer.model[-2].eval()

            def on_validation(self, trainer, result):
                if program.peeks:
                    trainer.model.eval()

        def step(model, batch):
            return self.loss(scores := model(batch[0]), batch[1]), scores

        sizes = {"batch_size": batch_size, "global_batch_size": GLOBAL_BATCH, "epochs": EPOCHS, "loader_workers": 0}
        rule = {"lr": RATE, "momentum": 0, "weight_decay": 0, "warmup_epochs": 0, "schedule": "constant"}
        quiet = {"log_every": 1, "tensorboard": False, "device": "cpu", "output": output}
        parts = {"step": step} if self.as_step else {"loss": self.loss}
        config = TrainConfig(**sizes | rule | quiet | settings)
        return Trainer(config, model=model, train_data=self.train, val_data=self.val, callbacks=[Meddling()], **parts)

    def plain_loop(self):
        """Returns the last state, each step's loss and the last validation. Only the order is hvdtrain's."""
        model, loss = copy.deepcopy(self.model), self.loss or (lambda s, t: F.cross_entropy(s, t.flatten()))
        optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
        for order in Plan(SIZE, SIZE, SIZE, EPOCHS).requests(Progress(), 0, 1):
            for rows in torch.from_numpy(order.indices).split(GLOBAL_BATCH):
                model.train()
                if 0 < self.frozen_at <= len(losses):
                    model[-2].eval()
                inputs, targets = self.train[rows]
                optimizer.zero_grad()
                (value := loss(model(inputs), targets)).backward()
                optimizer.step()
                losses.append(value.item())
        with torch.no_grad():
            scores, targets = model.eval()(self.val.tensors[0]), self.val.tensors[1]
            metrics = {"loss": loss(scores, targets).item()}
        if self.kind in ("classes", "column", "ignored"):
            hits = (scores.argmax(1) == targets.flatten())[targets.flatten() >= 0]
            metrics["acc1"] = 100 * hits.double().mean().item()
        return model.train().state_dict(), losses, metrics


def outcome(trainer):
    """Returns what `plain_loop` does, but for the losses, which only rank 0's records hold."""
    result = trainer.fit()
    metrics = {name: value for name, value in result.validation.metrics.items() if name in ("loss", "acc1")}
    return trainer.model.train().state_dict(), metrics, result.model_digest
