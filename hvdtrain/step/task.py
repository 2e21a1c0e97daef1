"""Computes a model's outputs and its loss for one batch."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from hvdtrain.data.split import Batch, Collated
from hvdtrain.data.targets.scale import Units
from hvdtrain.errors import InputError
from hvdtrain.metrics import true_classes
from hvdtrain.models.outputs import Loss, find_logits, logits, main_output, with_auxiliary_heads
from hvdtrain.step.distillation import Distillation
from hvdtrain.step.features import Features
from hvdtrain.step.flipped_scoring import mean_of_both_sides
from hvdtrain.step.losses import Losses
from hvdtrain.step.means import Means
from hvdtrain.step.mixing import Augment
from hvdtrain.step.model_watch import ModelWatch
from hvdtrain.step.overrides import StepFunction


def _without_column(targets: Any, scores: Tensor) -> Any:
    """Reshapes class indices of shape (N, 1) to (N,), and leaves any other targets as they are."""
    truths = true_classes(scores, targets)
    return targets if truths is None else truths


def _model_arguments(batch: Batch) -> tuple[Sequence[Any], Mapping[str, Any]]:
    return batch.inputs.arguments() if isinstance(batch.inputs, Collated) else ([batch.inputs], {})


class Task:
    """Computes a batch's outputs and loss, with the user's `step` or `loss` function or else the built-in `losses`."""

    def __init__(
        self,
        losses: Losses,
        loss: Loss | None,
        step: StepFunction | None,
        classes: int,
        *,
        augmentations: Sequence[Augment] = (),
        distillation: Distillation | None = None,
        units: Units | None = None,
        flip_tta: bool = False,
    ) -> None:
        self.losses, self.form, self.classes = losses, losses.form, classes
        self.distillation, self._units = distillation, units
        self.has_own_step = step is not None
        self.flip_tta = flip_tta and not self.has_own_step
        self.modules = [part for part in (loss, step) if isinstance(part, nn.Module)]
        self._step, self._augmentations = step, augmentations
        self._has_own_loss = loss is not None
        self.watch = ModelWatch()

        def for_loss(targets: Any, scores: Tensor) -> Any:
            return units.standardised(targets) if units else _without_column(targets, scores)

        def built_in(outputs: Any, targets: Any) -> Tensor:
            scores = logits(outputs, classes)
            return self.losses.training(scores, for_loss(targets, scores))

        def exact(outputs: Any, targets: Any) -> Tensor:
            scores = logits(outputs, classes)
            return self.losses.validation(scores, for_loss(targets, scores))

        self._training_loss = with_auxiliary_heads(built_in if loss is None else loss)
        self._validation_loss = exact if loss is None else loss

    @property
    def is_built_in(self) -> bool:
        """Whether the loss is one of hvdtrain's, and the same function of the scores and the targets in each step."""
        return not (self.has_own_step or self._has_own_loss or self.distillation or self.losses.changes_by_step)

    def mix(self, batch: Batch) -> Batch:
        """Applies the augmentations that work on a whole batch: random erasing, mixup and CutMix."""
        for augment in self._augmentations:
            batch = augment(batch)
        return batch

    def outputs(self, model: nn.Module, batch: Batch) -> Any:
        if isinstance(batch.inputs, Features):
            return batch.inputs.head(batch.inputs.values)
        arguments, options = _model_arguments(batch)
        return model(*arguments, **options)

    def answers(self, model: nn.Module, batch: Batch) -> Any:
        """Returns the outputs that are scored or predicted, which --flip-tta averages over mirror images."""
        if not self.flip_tta:
            return self.outputs(model, batch)
        arguments, options = _model_arguments(batch)
        images = None if options or len(arguments) != 1 else arguments[0]
        return mean_of_both_sides(model, images, self.classes, is_for_own_loss=self._has_own_loss)

    def in_own_units(self, outputs: Any) -> Any:
        """Turns a regression model's outputs into answers in the targets' units, and leaves any others as they are."""
        return self._units.restored(logits(outputs, self.classes)) if self._units else outputs

    def scores(self, outputs: Any) -> Tensor | None:
        """Picks the class scores out of a model's outputs, for counting accuracy, or returns None if there are none."""
        return find_logits(outputs, self.classes)

    def try_out(self, model: nn.Module, batch: Batch) -> None:
        """Runs one forward pass in the way that training will, and discards the result."""
        if self.has_own_step:
            self.loss(model, batch, training=False)
        else:
            self.outputs(model, batch)

    def loss(self, model: nn.Module, batch: Batch, *, training: bool, means: Means | None = None) -> tuple[Tensor, Any]:
        """Returns the batch's mean loss and the model's main output. `means` records what the loss was divided by."""
        watching = means or contextlib.nullcontext()
        # Only a loss of the user's can make use of one that the model has computed.
        of_model = means if self.has_own_step or self._has_own_loss else None
        watching_model: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if of_model:
            watching_model = self.watch.watching(model, of_model) if training else of_model
        if self._step is not None:
            whole = batch.inputs.whole if isinstance(batch.inputs, Collated) else (batch.inputs, batch.targets)
            with watching_model:
                returned = self._step(model, whole)
            loss, outputs = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
        elif batch.targets is None:
            raise InputError(
                "The samples have no target. Return (input, target), or a dict with a key called target or label. "
                "Or compute the loss yourself, with step=."
            )
        elif training and self.distillation:
            outputs, for_teacher = self.distillation.heads(self.outputs(model, batch))
            images = batch.inputs.arguments()[0][0] if isinstance(batch.inputs, Collated) else batch.inputs
            with watching:
                loss = self._training_loss(outputs, batch.targets)
            loss = self.distillation.loss(loss, logits(for_teacher, self.classes), images)
        else:
            with watching_model:
                outputs = self.outputs(model, batch) if training else self.answers(model, batch)
            with watching:
                loss = (self._training_loss if training else self._validation_loss)(outputs, batch.targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            wanted = "loss= must return a mean"
            if self.has_own_step:
                wanted = "step= must return the mean loss, or (loss, outputs)"
            raise InputError(f"{wanted}, but the loss is {got}.")
        if means and any(loss is total for total in means.sums):
            raise InputError(
                "The loss is a sum over the batch, so the training would depend on the size of the micro-batches. "
                "Use reduction='mean', and multiply the learning rate by the global batch size to keep the same steps."
            )
        if of_model and training:
            self.watch.after_pass(of_model, loss)
        return loss.reshape(()) if loss.ndim else loss, main_output(outputs)
