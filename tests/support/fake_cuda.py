"""A GPU where there is none: tensors that say `cuda:0` and are computed on the CPU.

As with torch's FakeTensorMode, operators refuse mixed devices. These tensors also have values, so a whole run can be
made and compared. Whatever would make the host wait for a real GPU is noted in `waits`, and a stream that reads what
another has written, without having waited for it, is an error. Like CUDA, it refuses some operators in
deterministic mode, and every kernel if torch was not built for `properties`. It shows nothing of speed or of rounding.

A process needs `environment(folder)`, and then calls `install()`.
"""

import contextlib
import subprocess
import threading
import traceback
import types
from pathlib import Path

import torch
from torch.optim.optimizer import _foreach_supported_types
from torch.utils import _foreach_utils
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
waits = []  # where each was
operators = set()  # that have run on the GPU, each with whether that was on the default stream
convolutions = set()  # the fp32 precisions that cuDNN would have been given for them
properties = types.SimpleNamespace(
    name="a fake GPU",
    total_memory=80 << 30,
    uuid="fake",
    major=9,
    minor=0,
    multi_processor_count=132,
    pci_domain_id=0xFFFF,
    pci_bus_id=0,
    pci_device_id=0,
)

_ARCHITECTURES = (75, 80, 86, 90, 100, 120)  # that torch for CUDA 13 is built for
# The operators behind the list in the documentation of torch.use_deterministic_algorithms.
_NONDETERMINISTIC = {
    "_adaptive_avg_pool2d_backward",
    "_adaptive_avg_pool3d_backward",
    "_ctc_loss_backward",
    "adaptive_max_pool2d_backward",
    "avg_pool3d_backward",
    "fractional_max_pool2d_backward",
    "fractional_max_pool3d_backward",
    "grid_sampler_2d_backward",
    "grid_sampler_3d_backward",
    "histc",
    "max_unpool2d",
    "max_unpool3d",
    "nll_loss2d_forward",
    "put_",
    *(f"reflection_pad{axes}d_backward" for axes in (1, 2, 3)),
    *(f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{mode}_aa_backward" for mode in ("bilinear2d", "bicubic2d")),
}
_COPIES = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_written = {}  # by storage: the stream that wrote it last, and that stream's count of operators then
_local = threading.local()


def environment(folder):
    library = Path(folder, "fake_cuda.so")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, "-o", library, Path(__file__).with_suffix(".c")], check=True, timeout=60)
    return {"LD_PRELOAD": str(library)}


def _wait(*_):
    ours = [frame for frame in traceback.extract_stack() if "/hvdtrain/" in frame.filename]
    waits.append(f"{Path(ours[-1].filename).name}: {ours[-1].line}" if ours else "outside hvdtrain")


class Stream:
    def __init__(self):
        self.seen = {self: 0}  # how many of each stream's operators are sure to have ended before this one's next

    def record_event(self, event=None):
        event = event or Event()
        event.seen = dict(self.seen)
        return event

    def wait_event(self, event):
        self.seen |= {stream: max(count, self.seen.get(stream, 0)) for stream, count in event.seen.items()}

    synchronize = _wait


class Event:
    def __init__(self, enable_timing=False):
        self.seen = {}

    def elapsed_time(self, later):
        return 0.001

    synchronize = _wait


_DEFAULT = Stream()


def _current_stream(device=None):
    return getattr(_local, "stream", _DEFAULT)


@contextlib.contextmanager
def _on_stream(stream):
    before, _local.stream = _current_stream(), stream
    try:
        yield
    finally:
        _local.stream = before


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        operators.add(("record_stream", stream is _DEFAULT))


def on_cpu(x):
    """The same memory."""
    if not isinstance(x, OnGpu):
        return x
    with torch._C._DisableTorchDispatch():
        return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _on_gpu(x):
    with torch._C._DisableTorchDispatch():
        return torch.Tensor._make_subclass(OnGpu, x, dispatch_device=True, device_for_backend_keys=GPU)


def _run(operator, args, kwargs):
    if operator is torch.ops.prim.device.default:
        return GPU
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    ours, target = [x for x in tensors if isinstance(x, OnGpu)], kwargs.get("device")
    ends_on_gpu = target.type == "cuda" if target else bool(ours)
    if "pin_memory" in kwargs:
        kwargs = kwargs | {"pin_memory": False}
    if not ours and not ends_on_gpu:
        return operator(*args, **kwargs)
    _check(operator, args, kwargs, tensors, ours, ends_on_gpu)
    _check_kernel(operator, args)
    if target and ends_on_gpu:
        kwargs = kwargs | {"device": torch.device("cpu")}
    given = {id(x): on_cpu(x) for x in tensors}
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: given[id(x)], (args, kwargs))
    result = operator(*args, **kwargs)
    stream, returned = _current_stream(), {id(given[id(x)]): x for x in tensors}
    stream.seen[stream] += 1
    operators.add((operator.overloadpacket.__name__, stream is _DEFAULT))

    def placed(x):
        if ends_on_gpu and not operator.is_view:
            _written[x.untyped_storage().data_ptr()] = stream, stream.seen[stream]
        return returned[id(x)] if id(x) in returned else _on_gpu(x) if ends_on_gpu else x

    return pytree.tree_map_only(torch.Tensor, placed, result)


def _check(operator, args, kwargs, tensors, ours, ends_on_gpu):
    stream = _current_stream()
    for x in ours:
        writer, count = _written.get(x.untyped_storage().data_ptr(), (stream, 0))
        if x.numel() and stream.seen.get(writer, 0) < count:
            raise RuntimeError(f"{operator} reads a tensor that another stream may still be writing")
    on_host = [x for x in tensors if not isinstance(x, OnGpu) and x.ndim]
    if operator in _COPIES:
        is_to_host = not isinstance(args[0], OnGpu) if operator is aten.copy_.default else not ends_on_gpu
        if is_to_host or (on_host and not (kwargs.get("non_blocking") or args[2:] == (True,))):
            _wait()
    elif operator in _INDEXING:
        if on_host or any(x is not None and x.dtype == torch.bool for x in args[1]):
            _wait()
    elif on_host and ours:
        raise RuntimeError(f"{operator} expected all tensors to be on the same device")
    elif any(tag in operator.tags for tag in _READS_VALUES):
        _wait()


def _check_kernel(operator, args):
    name = operator.overloadpacket.__name__
    if operator not in _COPIES and 10 * properties.major + properties.minor < min(_ARCHITECTURES):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore words.")
    is_refused = (
        name in _NONDETERMINISTIC
        or operator is aten.median.dim
        or (name == "bincount" and len(args) > 1 and args[1] is not None)
        or (name == "_embedding_bag_backward" and args[8] == 2)  # mode="max"
        or (name.startswith("scatter_reduce") and args[4] == "prod")
    )
    if is_refused and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name}_cuda does not have a deterministic implementation, but you set that mode.")
    if name == "convolution":
        convolutions.add(torch.backends.cudnn.conv.fp32_precision)


class _Factories(TorchDispatchMode):
    """Sees the operators that make a tensor on the GPU from none."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


def _enter():
    _Factories().__enter__()
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=) makes its copy where it can be seen


def install():
    replacements = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "get_device_name": lambda device=None: "a fake GPU",
        "get_device_properties": lambda device=None: properties,
        "get_arch_list": lambda: [f"sm_{number}" for number in _ARCHITECTURES],
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "default_generators": (torch.Generator(),),
        "memory_allocated": lambda device: 0,
        "max_memory_allocated": lambda device: 1,
        "memory_reserved": lambda device: 1,
        "reset_peak_memory_stats": lambda device: None,
        "mem_get_info": lambda device: (1 << 30, 1 << 30),
        "Stream": Stream,
        "Event": Event,
        "stream": _on_stream,
        "current_stream": _current_stream,
        "synchronize": _wait,
    }
    vars(torch.cuda).update(replacements)
    torch.backends.cudnn.enabled = False  # or BatchNorm would ask for an operator that no CPU has
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)  # a parameter must change its class to move
    for kinds in (_foreach_utils._foreach_supported_types, _foreach_supported_types):
        kinds.append(OnGpu)
    run = threading.Thread.run
    threading.Thread.run = lambda thread: (_enter(), run(thread))  # modes belong to a thread
    _enter()
