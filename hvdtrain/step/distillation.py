"""Knowledge distillation from a frozen teacher model, as in DeiT (Touvron et al., arXiv 2012.12877)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DistillationSettings(NamedTuple):
    distillation: str
    distillation_alpha: float
    distillation_tau: float


@dataclass
class Distillation:
    """A teacher model, and the loss that mixes its predictions with the true labels."""

    teacher: Callable[[Tensor], Tensor]  # maps the student's input to logits for the student's classes
    digest: str  # of the teacher's weights
    settings: DistillationSettings
    has_token: bool = False

    def prepare(self, student: nn.Module) -> None:
        """Switches on the student's distillation head, if it has one, as timm's distilled models do.

        Validation then uses the mean of the two heads.
        """
        if switch := getattr(student, "set_distilled_training", None):
            switch(True)
            self.has_token = True

    def heads(self, outputs: Any) -> tuple[Any, Any]:
        """Splits the student's outputs into those that learn from the labels and those that learn from the teacher."""
        return outputs if self.has_token and isinstance(outputs, tuple) else (outputs, outputs)

    def loss(self, label_loss: Tensor, scores: Tensor, images: Tensor) -> Tensor:
        """Returns the weighted sum of the loss on the labels and the student's loss against the teacher's output."""
        kind, alpha, tau = self.settings
        with torch.no_grad():
            teacher_scores = self.teacher(images).float()
        if kind == "hard":
            teacher_loss = F.cross_entropy(scores, teacher_scores.argmax(1))
        else:  # DeiT takes the mean over the classes too
            student, teacher = (F.log_softmax(x / tau, 1) for x in (scores.float(), teacher_scores))
            teacher_loss = F.kl_div(student, teacher, reduction="sum", log_target=True) * tau**2 / scores.numel()
        return (1 - alpha) * label_loss + alpha * teacher_loss
