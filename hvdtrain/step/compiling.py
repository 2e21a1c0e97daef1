"""Implements --compile: the model, and the built-in loss of hvdtrain's own images, become one graph."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from hvdtrain.data.split import Batch
from hvdtrain.errors import HvdtrainError
from hvdtrain.models.modes import replacing_forwards
from hvdtrain.step.means import Means
from hvdtrain.step.task import Task
from hvdtrain.system.resources import cache_folder

# A model whose `forward` reads a changing Python value is compiled anew for each. Past the first limit torch warns and
# runs it as it is. A repeatable run must not, so it has more room and then ends.
_MOST_GRAPHS, _MOST_REPEATABLE_GRAPHS = 16, 64


class CompileSettings(NamedTuple):
    is_repeatable: bool  # the compiled code may depend neither on timings, nor on the hosts or the earlier shapes
    has_several_hosts: bool
    has_own_images: bool  # their shapes are known, and their targets are never ones that a loss ignores
    last_side: int | None  # of crops that grow


def _forward(model: nn.Module, *arguments: Any, **options: Any) -> Any:
    return type(model).forward(model, *arguments, **options)


def _forward_and_loss(task: Task, model: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
    return task.loss(model, Batch(inputs, targets, 0), training=True)


class Compiled:
    """Runs the training passes of a model as compiled code. Outside `active()` the model is untouched."""

    def __init__(self, model: nn.Module, task: Task, settings: CompileSettings) -> None:
        _keep_code_between_jobs()
        self._model, self._task = model, task
        self._includes_loss = settings.has_own_images and task.is_built_in
        self._last_side = None if settings.is_repeatable else settings.last_side
        self._is_growing = False
        self._function = _forward_and_loss if self._includes_loss else _forward
        self._limits = {
            "recompile_limit": _MOST_REPEATABLE_GRAPHS if settings.is_repeatable else _MOST_GRAPHS,
            "fail_on_recompile_limit_hit": settings.is_repeatable,
        }
        torch._dynamo.reset_code(self._function.__code__)  # the graphs of an earlier run would count too
        self._compiled = _compile(self._function, settings)
        self._forwards = {} if self._includes_loss else {model: partial(self._compiled, model)}
        task.keep_watching_model()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Wraps a forward and a backward pass, either of which may compile."""
        try:
            with torch._dynamo.config.patch(self._limits), replacing_forwards(self._forwards):
                yield
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            raise HvdtrainError(
                f"The model has been compiled {_MOST_REPEATABLE_GRAPHS} times, since its inputs' shapes or a value "
                "that it reads keep changing. Leave out --compile, or else --exact and --deterministic."
            ) from None
        except torch._dynamo.exc.ShortenTraceback as error:  # the base of the compiler's own failures
            reason = " ".join(str(error).split("\n\n")[0].split())[:300]
            raise HvdtrainError(f"--compile failed: {reason}. It needs a C++ compiler; or leave it out.") from None

    def loss(self, batch: Batch, means: Means) -> tuple[Tensor, Any]:
        """Does what `Task.loss` does in training. `means` need not watch a built-in loss of our own images."""
        if self._last_side:
            self._share_graph_while_growing(batch.inputs)
        if self._includes_loss:
            return self._compiled(self._task, self._model, batch.inputs, batch.targets)
        return self._task.loss(self._model, batch, training=True, means=means)

    def _share_graph_while_growing(self, images: Tensor) -> None:
        """All sizes on the way share one graph. The last size, at which most time is spent, gets a faster one."""
        was_growing, self._is_growing = self._is_growing, images.shape[-1] != self._last_side
        if self._is_growing:
            torch._dynamo.maybe_mark_dynamic(images, [2, 3])
        elif was_growing:
            torch._dynamo.reset_code(self._function.__code__)


def _backend(graph: fx.GraphModule, inputs: list[Any], *, settings: CompileSettings) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    from hvdtrain.step.pieces import in_pieces

    inductor = partial(compile_fx, config_patches={"deterministic": settings.is_repeatable})
    overlaps = settings.has_several_hosts and not settings.is_repeatable
    compiled: Any = in_pieces(graph, inputs, inductor) if overlaps else inductor(graph, inputs)

    def run(*arguments: Any) -> Any:
        # `Means` has been traced into the graph, and would only slow down each of its operators.
        with torch._C.DisableTorchFunction():
            return compiled(*arguments)

    return run


def _compile(function: Any, settings: CompileSettings) -> Any:
    # With None, a dimension that is seen to vary in the user's data is left open in the next graph.
    dynamic = False if settings.has_own_images or settings.is_repeatable else None
    return torch.compile(function, backend=partial(_backend, settings=settings), dynamic=dynamic)


def _keep_code_between_jobs() -> None:
    """Moves torch's cache of compiled code out of the temporary folder, unless the user has given it a place."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):  # which torch sets by itself
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder("compiled").absolute())
