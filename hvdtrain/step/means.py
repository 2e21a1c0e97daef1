"""Records what each of torch's loss functions divides by, wherever the user's `loss` or `step` calls one.

Weighting a micro-batch's mean by its number of samples is right only if the loss divides by that number. But
cross-entropy divides by the class weights of its targets and leaves out ignored ones, and a loss over selected rows
divides by their count.
"""

import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils import _pytree as pytree

from hvdtrain.data.split import Batch

_BY_TARGET_WEIGHTS = {"cross_entropy", "nll_loss", "linear_cross_entropy"}
_BY_GIVEN_WEIGHTS = {"mse_loss", "l1_loss"}
_BY_ROWS = {
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss", "gaussian_nll_loss"),
    *("hinge_embedding_loss", "huber_loss", "kl_div", "margin_ranking_loss", "multi_margin_loss"),
    *("multilabel_margin_loss", "multilabel_soft_margin_loss", "poisson_nll_loss", "smooth_l1_loss"),
    *("soft_margin_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss"),
}
_LOSSES = frozenset(getattr(F, name) for name in (_BY_TARGET_WEIGHTS | _BY_GIVEN_WEIGHTS | _BY_ROWS) & set(dir(F)))
_IGNORED = -100  # torch's default
_MOST_SCALAR_OPERATIONS = 256

StepWeights = Mapping[str, Sequence[float | None]]  # by call site and call: the whole step's divisor per sample


class Mean(NamedTuple):
    """One call of a torch loss function that reduces by a mean, with its value and what it divided by."""

    site: str  # the line of the user's code that made it
    weight: Tensor | float  # its divisor per sample of the batch; a tensor if only the device knows it
    rows: int  # of its input
    value: Tensor
    node: Any  # its node in the autograd graph
    slope: Tensor | float = math.nan  # the derivative of the total loss by this mean, where that is known

    @property
    def is_per_sample(self) -> bool:
        return not isinstance(self.weight, Tensor) and self.weight == 1


class Means(TorchFunctionMode):
    """A context that records each call of a mean-reducing torch loss in `found`.

    A call that `weights` lists is divided by its share of the whole step's divisor, and not by its own.
    """

    def __init__(self, batch: Batch, weights: StepWeights | None = None) -> None:
        super().__init__()
        self._weights = weights or {}
        is_plain = isinstance(batch.targets, Tensor) and not batch.has_negative_target
        self._plain_targets: tuple[Tensor, int] | None = (batch.targets, batch.targets._version) if is_plain else None
        # A lone readable image was duplicated for BatchNorm.
        self.rows = len(batch.targets) if batch.skipped else batch.size
        self.found: list[Mean] = []
        self._is_compiled = False
        self.sums: list[Tensor] = []  # the results of reduction="sum"

    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function not in _LOSSES:
            return self._other(function, arguments, options or {})
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._compiled_loss)(function, arguments, options or {})
        return self._loss(function, arguments, options or {})

    def _compiled_loss(self, *call: Any) -> Tensor:
        self._is_compiled = True
        return self._loss(*call)

    def _other(self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        return function(*arguments, **options)

    def _loss(self, function: Callable[..., Tensor], arguments: Sequence[Any], options: dict[str, Any]) -> Tensor:
        site, options = _call_site(function, options)
        reduction = options["reduction"]
        if options.get("size_average") is not None or options.get("reduce") is not None:
            reduction = torch.nn._reduction.legacy_get_string(options.get("size_average"), options.get("reduce"), False)
        if reduction not in ("mean", "batchmean"):
            result = function(*arguments, **options)
            if reduction == "sum":
                self.sums.append(result)
            return result
        rows = len(arguments[0]) if arguments[0].ndim else 1
        divisor = self._divisor(function.__name__, arguments, options, rows)
        call = sum(mean.site == site for mean in self.found)
        step_divisors = self._weights.get(site, ())
        of_step = step_divisors[call] if call < len(step_divisors) else None
        if isinstance(divisor, Tensor) or not divisor:  # the mean of nothing would be NaN, and so would its gradient
            total = function(*arguments, **options | _summing(options))
            usable = torch.where(divisor > 0, divisor, 1) if isinstance(divisor, Tensor) else 1
            value = total / (usable if of_step is None else self.rows * of_step)
            value = value.to(total.dtype)
        else:
            value = function(*arguments, **options)
            value = value if of_step is None else value * (divisor / (self.rows * of_step))
        self.found.append(Mean(site, divisor / self.rows, rows, value.detach().clone(), value.grad_fn))
        return self._returned(value)

    def _returned(self, value: Tensor) -> Tensor:
        return value

    def _divisor(self, name: str, arguments: Sequence[Any], options: Mapping[str, Any], rows: int) -> Tensor | int:
        weights, targets = options.get("weight"), arguments[-1]
        if name in _BY_GIVEN_WEIGHTS and weights is not None:
            return weights.detach().double().sum()
        if name not in _BY_TARGET_WEIGHTS or targets.is_floating_point():
            return rows
        ignored = _IGNORED if options["ignore_index"] is None else options["ignore_index"]
        if weights is None and ignored < 0 and self._has_no_negative(targets):
            return targets.numel()
        counts = (targets != ignored).double()
        return (counts if weights is None else counts * weights[targets.long().clamp(0, len(weights) - 1)]).sum()

    def _has_no_negative(self, targets: Tensor) -> bool:
        """Returns whether these targets are known to be free of negative values, without a wait for a GPU."""
        if self._plain_targets:
            own, version = self._plain_targets
            if (targets is own or targets._base is own) and own._version == version:
                return True
        return targets.is_cpu and not (targets < 0).any()

    def call_unwatched(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Calls a function from within this context, but without the cost of watching each of its operators."""
        if torch.compiler.is_compiling() or _get_current_function_mode() is not self:
            return function(*arguments, **options)
        with _pop_mode_temporarily():
            return function(*arguments, **options)

    def with_slopes(self, loss: Tensor) -> list[Mean]:
        """Returns the recorded means, each with the loss's derivative by it, and without their autograd nodes.

        Compiled code may not be able to run backward twice, so there the derivatives of inner means stay unknown.
        """
        slopes: dict[Any, Any] = {loss.grad_fn: 1.0}
        inner = [x.node for x in self.found if x.node is not None and x.node not in slopes]
        if inner and loss.requires_grad and not self._is_compiled:
            edges = [GradientEdge(node, 0) for node in inner]
            found = torch.autograd.grad(loss, edges, retain_graph=True, allow_unused=True)
            slopes |= {node: slope for node, slope in zip(inner, found, strict=True) if slope is not None}
        return [mean._replace(node=None, slope=slopes.get(mean.node, math.nan)) for mean in self.found]

    def explains(self, loss: Tensor) -> bool:
        """Returns whether all of the loss's gradient flows through the recorded means, so that it has no other term."""
        ends, waiting = {mean.node for mean in self.found}, [loss.grad_fn]
        for _ in range(_MOST_SCALAR_OPERATIONS):
            if not waiting:
                return bool(self.found)
            node = waiting.pop()
            if node is not None and node not in ends:
                if not node.next_functions:  # a parameter
                    return False
                waiting += [earlier for earlier, _ in node.next_functions]
        return False

    def has_missed_a_loss(self, loss: Tensor) -> bool:
        """Returns whether the loss's graph has a node of one of torch's losses that no recorded mean accounts for."""
        seen, waiting = {None, *(mean.node for mean in self.found)}, [loss.grad_fn]
        while waiting:
            node: Any = waiting.pop()
            if node not in seen:
                if re.search("Loss|CrossEntropy", node.name()):
                    return True
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        return False


class ScoredMeans(Means):
    """Records the loss's means during validation, where no autograd graph is built.

    To find the loss's derivative by each mean, whatever is computed from a mean is repeated on a *twin* with a graph.
    """

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self._roots: list[Tensor] = []
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}  # the tensor is held too, so that its id stays its own

    def _returned(self, value: Tensor) -> Tensor:
        self._roots.append(value.detach().clone().requires_grad_())
        self._twins[id(value)] = value, self._roots[-1]
        return value

    def _other(self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not self._twins:
            return function(*arguments, **options)
        if not any(id(leaf) in self._twins for leaf in pytree.tree_leaves((arguments, options))):
            return function(*arguments, **options)
        with torch.enable_grad():
            copies = pytree.tree_map_only(Tensor, self._twin, (arguments, options))
        result = function(*arguments, **options)
        if function is Tensor.__setitem__:
            with torch.enable_grad():
                function(*copies[0])
            self._twins[id(arguments[0])] = arguments[0], copies[0][0]
        elif isinstance(result, Tensor) and result.is_floating_point():
            with torch.enable_grad():
                twin = copies[0][0] if function is Tensor.detach else function(*copies[0], **copies[1])
            self._twins[id(result)] = result, twin
        return result

    def _twin(self, tensor: Tensor) -> Tensor:
        return self._twins.get(id(tensor), (tensor, tensor))[1].clone()

    def with_slopes(self, loss: Tensor) -> list[Mean]:
        twin = self._twins.get(id(loss), (loss, loss))[1]
        if not (self.found and twin.requires_grad):
            return [mean._replace(slope=0.0) for mean in self.found]
        slopes = torch.autograd.grad(twin, self._roots, torch.ones_like(twin), materialize_grads=True)
        return [mean._replace(slope=slope) for slope, mean in zip(slopes, self.found, strict=True)]


def _summing(options: Mapping[str, Any]) -> dict[str, Any]:
    return {"reduction": "sum"} | {name: None for name in ("size_average", "reduce") if name in options}


def _call_site(function: Callable[..., Tensor], options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the line outside torch that called a loss function, and the call's keyword arguments."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        if frame.f_code is F.l1_loss.__code__:  # it passes a function mode all its arguments but `weight`
            options = options | {"weight": frame.f_locals["weight"]}
        frame = frame.f_back
    return f"{function.__name__} in {frame.f_code.co_qualname}:{frame.f_lineno}", options
