"""Implements --compile: the model, and the built-in loss of hvdtrain's own images, become one graph.

Any other loss stays outside. If the model then has several outputs, its blocks are compiled one by one, since a graph
gives zeros for gradients to the parameters of an output that the loss does not use, and those would be decayed.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from hvdtrain.data.split import Batch
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.models import buffers
from hvdtrain.models.layers import blocks
from hvdtrain.models.modes import replacing_calls
from hvdtrain.step.means import Means
from hvdtrain.step.task import Task
from hvdtrain.system import seeding
from hvdtrain.system.device import map_tensors
from hvdtrain.system.resources import cache_folder

# A model whose `forward` reads a changing Python value is compiled anew for each. Past the first limit torch warns and
# runs it as it is. A repeatable run must not, so it has more room and then ends.
_MOST_GRAPHS, _MOST_REPEATABLE_GRAPHS = 16, 64


class CompileSettings(NamedTuple):
    is_repeatable: bool  # the compiled code may depend neither on timings, nor on the hosts or the earlier shapes
    has_several_hosts: bool
    has_own_images: bool  # their targets are never ones that a loss ignores
    last_size: tuple[int, int] | None  # of crops that grow


def _call(module: nn.Module, /, *arguments: Any, **options: Any) -> Any:
    return module._call_impl(*arguments, **options)


def _is_one_batch(outputs: Any) -> bool:
    """Returns whether a model's outputs hold a single tensor of floats, which is no loss of its own."""
    floats = [leaf for leaf in pytree.tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return len(floats) == 1 and floats[0].ndim > 0


def _forward_and_loss(task: Task, model: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
    return task.loss(model, Batch(inputs, targets, 0), training=True)


class Compiled:
    """Runs the training passes of a model as compiled code. Outside `active()` the model is untouched."""

    def __init__(self, model: nn.Module, task: Task, settings: CompileSettings) -> None:
        if isinstance(model, torch.jit.ScriptModule):
            raise InputError("--compile does not work on a TorchScript model. Leave it out, or give the plain model.")
        _keep_code_between_jobs()
        self._model, self._task = model, task
        self._includes_loss = settings.has_own_images and task.is_built_in
        self._last_size = None if settings.is_repeatable else settings.last_size
        self._is_growing = False
        self._function = _forward_and_loss if self._includes_loss else _call
        parts = [] if self._includes_loss else [block for block in blocks(model) if block is not model]
        most_graphs = (_MOST_REPEATABLE_GRAPHS if settings.is_repeatable else _MOST_GRAPHS) + 2 * len(parts)
        self._options = {
            "skip_nnmodule_hook_guards": False,  # or a hook that is added in mid-run would never be called
            "recompile_limit": most_graphs,
            "fail_on_recompile_limit_hit": settings.is_repeatable,
        }
        torch._dynamo.reset_code(self._function.__code__)  # the graphs of an earlier run would count too
        self._compiled = torch.compile(self._function, backend=partial(_backend, settings=settings), dynamic=False)
        self._calls: dict[nn.Module, Callable[..., Any]] = {part: partial(self._call_block, part) for part in parts}
        if not self._includes_loss:
            self._calls[model] = self._call_model
        self._is_whole: bool | None = None  # whether the model is compiled whole, once that is known
        self._is_trying = False
        task.watch.keep_on()  # a change would compile the model anew

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Wraps a forward and a backward pass, either of which may compile."""
        try:
            with torch._dynamo.config.patch(self._options), replacing_calls(self._calls):
                yield
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            raise HvdtrainError(
                f"The model has been compiled {self._options['recompile_limit']} times, since its inputs' shapes or a "
                "value that it reads keep changing. Leave out --compile, or else --exact and --deterministic."
            ) from None
        except torch._dynamo.exc.ShortenTraceback as error:  # the base of the compiler's own failures
            reason = " ".join(str(getattr(error, "inner_exception", error)).split("\n\n")[0].split())[:300]
            raise HvdtrainError(f"--compile failed: {reason}. It needs a C++ compiler; or leave it out.") from None

    def loss(self, batch: Batch, means: Means) -> tuple[Tensor, Any]:
        """Does what `Task.loss` does in training. `means` need not watch a built-in loss of our own images."""
        if self._last_size:
            self._share_graph_while_growing(batch.inputs)
        if self._includes_loss:
            return self._compiled(self._task, self._model, batch.inputs, batch.targets)
        return self._task.loss(self._model, batch, training=True, means=means)

    def _call_model(self, *arguments: Any, **options: Any) -> Any:
        if self._is_whole is None:
            self._is_whole = _is_one_batch(self._trial_outputs(arguments, options))
        outputs = (self._compiled if self._is_whole else _call)(self._model, *arguments, **options)
        self._is_whole = self._is_whole and _is_one_batch(outputs)
        return outputs

    def _call_block(self, block: nn.Module, /, *arguments: Any, **options: Any) -> Any:
        return (_call if self._is_trying else self._compiled)(block, *arguments, **options)

    def _trial_outputs(self, arguments: Any, options: Any) -> Any:
        """Runs the model eagerly, and leaves no trace in it, in its inputs, or in the random numbers."""
        gpus = list({p.device for p in self._model.parameters() if p.is_cuda})
        with torch._C.DisableTorchFunction(), torch.no_grad(), seeding.preserved(), torch.random.fork_rng(gpus):
            before = buffers.Snapshot(self._model)
            arguments, options = map_tensors(torch.clone, (arguments, options))
            self._is_trying = True
            try:
                return _call(self._model, *arguments, **options)
            finally:
                self._is_trying = False
                before.restore()
                torch.clear_autocast_cache()  # whose weights have no gradients now

    def _share_graph_while_growing(self, images: Tensor) -> None:
        """All sizes on the way share one graph. The last size, at which most time is spent, gets a faster one."""
        was_growing, self._is_growing = self._is_growing, images.shape[2:] != self._last_size
        if self._is_growing:
            torch._dynamo.maybe_mark_dynamic(images, [2, 3])
        elif was_growing:
            torch._dynamo.reset_code(self._function.__code__)


def _backend(graph: fx.GraphModule, inputs: list[Any], *, settings: CompileSettings) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    from hvdtrain.step.pieces import in_pieces

    pieces = in_pieces(graph) if settings.has_several_hosts and not settings.is_repeatable else None
    compiled: Any = pieces or compile_fx(graph, inputs, config_patches={"deterministic": settings.is_repeatable})

    def run(*arguments: Any) -> Any:
        # `Means` has been traced into the graph, and would only slow down each of its operators.
        with torch._C.DisableTorchFunction():
            return compiled(*arguments)

    return run


def _keep_code_between_jobs() -> None:
    """Moves torch's cache of compiled code out of the temporary folder, unless the user has given it a place."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):  # which torch sets by itself
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder("compiled").absolute())
