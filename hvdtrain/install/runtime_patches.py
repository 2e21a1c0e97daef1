"""The edits that make Horovod's launcher and workers start, wait and fail well."""

from functools import partial

from hvdtrain.install.edit import Edit

_in_gloo = partial(Edit, "horovod/common/gloo/gloo_context.cc")
_in_gloo_run = partial(Edit, "horovod/runner/gloo_run.py")
_in_launch = partial(Edit, "horovod/runner/launch.py")
_in_operations = partial(Edit, "horovod/common/operations.cc")
_in_torch_ops = partial(Edit, "horovod/torch/mpi_ops_v2.cc")
_in_util = partial(Edit, "horovod/common/util.py")

_STALE = "Horovod does not load, as after an upgrade of torch. Run: hvdtrain install-horovod"
_NO_MPI = "Horovod has no MPI, or does not load. `hvdtrain doctor` says which, and what to do."

_RUN = [
    # The launcher takes a build for another torch to be one without backends, and says so in a traceback.
    *(
        _in_launch(old, old.replace("raise", f"raise SystemExit({text!r}) from"))
        for old, text in (
            ("raise ValueError('Neither MPI nor Gloo", _STALE),
            ("raise ValueError('Gloo support has not", _STALE),
            ("raise ValueError('Gloo support is required", _STALE),
            ("use_mpi:\n        if not mpi_built(verbose=verbose):\n            raise ValueError(", _NO_MPI),
        )
    ),
    # The thread that stops a worker may collect its exit code first. Popen then reports 0, as if the job had finished.
    Edit(
        "horovod/runner/common/util/safe_shell_exec.py",
        "    exit_code = executor_shell.wait()\n",
        "    try:\n"
        "        exit_code = os.waitstatus_to_exitcode(os.waitpid(executor_shell.pid, 0)[1])\n"
        "    except ChildProcessError:\n"
        "        exit_code = 143\n",
    ),
    # A worker that waits for a collective would spin on a core that its loaders or neighbours need.
    _in_torch_ops("std::this_thread::yield();", "std::this_thread::sleep_for(std::chrono::microseconds(50));"),
    # Gloo has one timeout for a peer that is starting and for one that has died. Give starting its own,
    # so that the other can be short.
    _in_gloo(
        "  std::unique_ptr<GlooStore> store;",
        "  const auto running_timeout = timeout;\n"
        "  timeout = std::max<std::chrono::milliseconds>(\n"
        '      timeout, std::chrono::seconds(GetIntEnvOrDefault("HOROVOD_GLOO_START_SECONDS", 120)));\n{}',
    ),
    _in_gloo("  store->Finalize();", "  context->setTimeout(running_timeout);\n{}"),
    # Gloo would ignore --network-interface for the connections that carry gradients, and use whatever the host's name
    # resolves to: often nothing, or 127.0.1.1.
    _in_gloo("  assert(global_context.IsEnabled());\n", "{}  gloo_iface_ = global_context.gloo_iface_;\n"),
    # The elastic launcher learns of a death when ssh ends, which it never does if the host falls silent.
    _in_gloo_run(
        "identity_file=settings.ssh_identity_file)\n",
        "{}            if settings.elastic and command.startswith('ssh '):\n"
        "                command = 'ssh -o ServerAliveInterval=1 -o ServerAliveCountMax=4' + command[3:]\n",
    ),
    # A worker whose host was withdrawn from an elastic job would end in an uncaught exception and a core dump.
    _in_gloo(
        "throw std::runtime_error(out.str());",
        'std::fprintf(stderr, "%s\\n", out.str().c_str());\n      std::_Exit(0);',
    ),
    # With both the cycle time and the fusion threshold set, starting again, as after a resize, would write to an
    # empty vector and crash.
    Edit(
        "horovod/common/parameter_manager.cc",
        "  } else {\n    Eigen::VectorXd v = TunableParameter::BestValue();",
        "  } else if (!fixed_values_.count(variable)) {\n    Eigen::VectorXd v = TunableParameter::BestValue();",
    ),
    # `horovodrun --gloo` would bury a worker's message under a traceback, and hide its exit code.
    _in_launch(
        "\n    _run(args)\n",
        "\n    try:\n"
        "        _run(args)\n"
        "    except RuntimeError as error:\n"
        "        _, found, code = str(error).rpartition('\\nExit code: ')\n"
        "        if not found:\n"
        "            raise\n"
        "        raise SystemExit(int(code))\n",
    ),
]

# Horovod's thread wakes once a cycle. A short cycle takes time from a CPU's computing, and a long one makes the end of
# each step wait. With HOROVOD_HURRY set, the cycle is cut short while a worker waits for a result.
_HURRY = [
    _in_operations("#include <atomic>\n", "{}#include <condition_variable>\n"),
    _in_operations(
        "bool RunLoopOnce(HorovodGlobalState& state);\n",
        """{}
std::mutex hurry_mutex;
std::condition_variable hurry_signal;
int waiting_threads = 0;

void SleepUnlessAwaited(std::chrono::steady_clock::duration cycle) {
  const auto shortest = std::chrono::microseconds(100);
  std::this_thread::sleep_for(shortest);
  std::unique_lock<std::mutex> lock(hurry_mutex);
  hurry_signal.wait_for(lock, cycle - shortest, [] { return waiting_threads > 0; });
}
""",
    ),
    _in_operations("std::this_thread::sleep_for(sleep_duration)", "SleepUnlessAwaited(sleep_duration)"),
    _in_operations(
        "void horovod_shutdown() {",
        """void horovod_count_waiting(int change) {
  static const bool enabled = GetBoolEnvOrDefault("HOROVOD_HURRY", false);
  std::lock_guard<std::mutex> lock(hurry_mutex);
  waiting_threads += enabled * change;
  hurry_signal.notify_all();
}

{}""",
    ),
    _in_torch_ops(
        "void WaitAndClear(int handle) {\n",
        """extern "C" void horovod_count_waiting(int change);

{}  struct Waiting {
    Waiting() { horovod_count_waiting(1); }
    ~Waiting() { horovod_count_waiting(-1); }
  };
  const auto waiting = handle_manager.PollHandle(handle) ? nullptr : std::make_unique<Waiting>();
""",
    ),
]

# To ask which backends Horovod has, horovodrun would import torch, which takes seconds. The build records them. With
# another release of torch it still asks, since Horovod may then not load.
_RECORDED_BACKENDS = [
    Edit(
        "CMakeLists.txt",
        "# Correctly wrap up json format\n",
        'file(APPEND "${CMAKE_LIBRARY_OUTPUT_DIRECTORY_ROOT}/metadata.json"\n'
        '     "\\"mpi\\": \\"${HAVE_MPI}\\",\\n\\"gloo\\": \\"${HAVE_GLOO}\\",\\n")\n{}',
    ),
    _in_util(
        "def _cache(f):\n",
        """def _was_built_with(backend):
    from importlib import metadata
    with open(os.path.join(os.path.dirname(__file__), os.pardir, 'metadata.json')) as file:
        built = json.load(file)
    installed = [torch.version.partition('+')[0] for torch in metadata.distributions(name='torch')]
    return built.get(backend) == 'TRUE' and installed[:1] == [built['pytorch'].partition('+')[0]]


{}""",
    ),
    *(
        _in_util(f"def {name}_built(verbose=False):\n", f"{{}}    if _was_built_with({name!r}):\n        return True\n")
        for name in ("mpi", "gloo")
    ),
]

EDITS = _RUN + _HURRY + _RECORDED_BACKENDS
