"""The changes that Horovod 0.28.1 needs, as edits to its unpacked source."""

import hashlib
from functools import partial
from pathlib import Path

from hvdtrain.errors import HvdtrainError
from hvdtrain.install import nccl_patches
from hvdtrain.install.edit import Edit

# These modules are copied into Horovod.
_ADDED = [Path(__file__).with_name(name) for name in ("elastic_hosts.py", "plain_data.py", "signing.py")]
_IMPORT_PLAIN_DATA = "from horovod.runner.common.util import plain_data\n"
_IMPORT_SIGNING = "from horovod.runner.common.util import signing\n"

_in_elastic_driver = partial(Edit, "horovod/runner/elastic/driver.py")
_in_gloo = partial(Edit, "horovod/common/gloo/gloo_context.cc")
_in_gloo_run = partial(Edit, "horovod/runner/gloo_run.py")
_in_http_client = partial(Edit, "horovod/runner/http/http_client.py")
_in_http_server = partial(Edit, "horovod/runner/http/http_server.py")
_in_http_store = partial(Edit, "horovod/common/gloo/http_store.cc")
_in_launch = partial(Edit, "horovod/runner/launch.py")
_in_mpi_run = partial(Edit, "horovod/runner/mpi_run.py")
_in_operations = partial(Edit, "horovod/common/operations.cc")
_in_network = partial(Edit, "horovod/runner/common/util/network.py")
_in_ports = partial(Edit, "horovod/runner/util/network.py")
_in_rendezvous = partial(Edit, "horovod/runner/elastic/rendezvous.py")
_in_torch_ops = partial(Edit, "horovod/torch/mpi_ops_v2.cc")
_in_util = partial(Edit, "horovod/common/util.py")

_COMPILE = [
    # torch's headers need C++20. The rest must be at least 17, or kDefaultTimeout is defined twice.
    Edit("horovod/torch/CMakeLists.txt", "CXX_STANDARD 14", "CXX_STANDARD 20"),
    Edit("CMakeLists.txt", "CXX_STANDARD 14", "CXX_STANDARD 17"),
    Edit("third_party/gloo/CMakeLists.txt", "-std=c++11", "-std=c++17"),
    Edit("horovod/common/ops/cuda/CMakeLists.txt", "CUDA_STANDARD 11", "CUDA_STANDARD 17"),
    # A CUDA build of torch and any nvcc on PATH would turn a CPU build into a CUDA build.
    Edit(
        "cmake/Modules/FindPytorch.cmake",
        "if(Pytorch_ROCM)",
        "if(NOT HAVE_CUDA)\n    set(Pytorch_CUDA FALSE)\nendif()\n{}",
    ),
    Edit("CMakeLists.txt", "if(CMAKE_CUDA_COMPILER)", "if(CMAKE_CUDA_COMPILER AND HOROVOD_GPU_OPERATIONS)"),
    # Debug information is over nine tenths of the wheel.
    Edit("setup.py", "'RelWithDebInfo'", "'Release'"),
    # From gcc 13 on, these headers no longer come with others.
    Edit("horovod/common/common.h", "#include <string>", "#include <cstdint>\n#include <stdexcept>\n{}"),
    Edit("horovod/common/group_table.h", "#include <mutex>", "#include <cstdint>\n#include <string>\n{}"),
    # gcc 15 takes <cstdint> from still more files, Gloo's among them.
    Edit(
        "CMakeLists.txt",
        "set(CMAKE_CXX_STANDARD_REQUIRED ON)",
        "{}\nadd_compile_options($<$<COMPILE_LANGUAGE:CXX>:-includecstdint>)",
    ),
    # New compilers refuse an assignment to these, even in a template that is never used.
    Edit("third_party/flatbuffers/include/flatbuffers/stl_emulation.h", "pointer const data_;", "pointer data_;"),
    Edit("third_party/flatbuffers/include/flatbuffers/stl_emulation.h", "const size_type count_;", "size_type count_;"),
    # Python 3.12 has no distutils.
    Edit("horovod/runner/js_run.py", "distutils.spawn import", "shutil import which as"),
    Edit(
        "horovod/torch/CMakeLists.txt",
        "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
        "import sysconfig; print(sysconfig.get_path('include'))",
    ),
]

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

# The elastic launcher unpickles what anyone sends to its port. The sender also chooses the key that signs
# the replies which the launcher then fetches, and anyone may read a worker's key back. All three are closed.
_PLAIN_DATA = [
    _in_rendezvous("import logging\n", "{}" + _IMPORT_PLAIN_DATA),
    _in_rendezvous("codec.loads_base64", "plain_data.load_registration"),
    _in_rendezvous("int(local_rank), addresses, secret_key)\n", "{}                return\n"),
    _in_network("import cloudpickle\n", "{}" + _IMPORT_PLAIN_DATA),
    _in_network("cloudpickle.loads(message)", "plain_data.load_message(message) if self.plain else {}"),
    # Python 3.11.2, which Debian 12 has, would pickle this flag as a call of getattr.
    Edit(
        "horovod/runner/elastic/worker.py",
        "    mixed = removed | added\n",
        "{}\n    def __reduce_ex__(self, protocol):\n        return type(self), (int(self),)\n",
    ),
    _in_network("    def write(self, obj", "    plain = False\n\n{}"),
    *(
        _in_network(
            f"        self.{line}\n", "{}        self._wire.plain = service_name == 'worker notification service'\n"
        )
        for line in ("_nics = nics", "_match_intf = match_intf")
    ),
]

# Horovod listens on every interface. Each server now listens only at the address that it gives to the workers,
# which is 127.0.0.1 in a job on one host.
_LOOPBACK = [
    _in_ports("def find_port(server_factory):", "def find_port(server_factory, address=''):"),
    _in_ports("addr = ('', port)", "addr = (address, port)"),
    # Debian gives a host's own name this address, which no interface lists. Horovod would take it for another host.
    _in_ports("local_addresses = set()", "local_addresses = {'127.0.1.1'}"),
    # The loopback interface can have further addresses, which other hosts can reach.
    _in_ports("        if addr.family == AF_INET:", "        if addr.family == AF_INET and driver_ip != '127.0.0.1':"),
    _in_http_server("handler_cls=RendezvousHandler", "{}, address=''"),
    _in_http_server("handler_cls, self._verbose)", "{}, address"),
    _in_http_server("def start_server(self", "{}, address=''"),
    _in_http_server("KVStoreHandler, self.verbose)", "{}, address"),
    _in_gloo_run("rendezvous.start()", "rendezvous.start(address=server_ip)"),
    _in_gloo_run("    global_rendezv_port = rendezvous.start(handler)\n", ""),
    _in_gloo_run(
        "    server_ip = network.get_driver_ip(nics)\n",
        "{}    global_rendezv_port = rendezvous.start(handler, server_ip)\n",
    ),
    _in_gloo_run("start_server()", "start_server(server_ip)"),
    _in_launch("start_server()", "start_server(driver_ip)"),
    # An elastic worker's notification service is given the name of one interface.
    _in_network("import find_port", "{}, get_local_intfs"),
    _in_network(
        "addr, self._make_handler())",
        "{},\n            '127.0.0.1' if isinstance(nics, str) and nics in get_local_intfs() else ''",
    ),
    # Open MPI's TCP transport listens on every interface, whichever it is told to use. One host needs only shared
    # memory.
    _in_mpi_run("import sys\n", "{}from horovod.runner.util.network import filter_local_addresses\n"),
    _in_mpi_run(
        "hosts.parse_hosts_and_slots(settings.hosts)\n",
        "{}    if mpi == _OMPI_IMPL and not filter_local_addresses(host_names):\n"
        "        mpi_impl_flags[mpi_impl_flags.index('-mca btl ^openib')] += ',ofi,tcp,uct'\n",
    ),
]

# Anyone who reaches the rendezvous could read and replace the workers' addresses, and so join the job.
_SIGNED = [
    _in_http_server("import threading\n", "{}" + _IMPORT_SIGNING),
    _in_http_server("KVStoreHandler(SimpleHTTPRequestHandler)", "KVStoreHandler(signing.SignedOnly)"),
    _in_http_server("class RendezvousHTTPServer(", "{}signing.Keyed, "),
    _in_http_server("class KVStoreHTTPServer(", "{}signing.Keyed, "),
    _in_http_client("from urllib.request import urlopen\n", _IMPORT_SIGNING),
    _in_http_client("resp = urlopen(req)", "resp = signing.send(req)"),
    _in_http_client("        urlopen(req)", "        signing.send(req)"),
    # The C++ client has Python sign for it, and so needs no cryptographic library. Python's lock is free meanwhile,
    # since ctypes releases it for the calls that wait for a rendezvous.
    _in_http_store(
        "void HTTPStore::Finalize() {",
        """using Signer = void (*)(const char* method, const char* url, const char* body, size_t length, char* header);
static Signer signer = nullptr;

extern "C" void horovod_set_signer(Signer function) { signer = function; }

static std::vector<std::string> Signature(const std::string& method, const std::string& url, const std::string& body) {
  if (signer == nullptr) throw std::logic_error("Nothing signs the requests to the rendezvous.");
  char header[256] = "";
  signer(method.c_str(), url.c_str(), body.data(), body.size(), header);
  return std::vector<std::string>(1, header);
}

{}""",
    ),
    _in_http_store("request.send(method, body)", "request.send(method, body, Signature(method, request.url(), body))"),
    Edit(
        "third_party/HTTPRequest/include/HTTPRequest.hpp",
        '        Response send(const std::string& method = "GET",',
        '        std::string url() const { return scheme + "://" + domain + ":" + port + path; }\n\n{}',
    ),
    Edit("horovod/common/basics.py", "from horovod.common import util as util\n", "{}" + _IMPORT_SIGNING),
    Edit(
        "horovod/common/basics.py",
        "mode=ctypes.RTLD_GLOBAL)\n",
        "{}        self.MPI_LIB_CTYPES.horovod_set_signer(signing.sign_for_gloo)\n",
    ),
    # Every launcher gives its workers the key.
    _in_gloo_run("import time\n", "{}" + _IMPORT_SIGNING),
    _in_gloo_run("    run_envs = {\n", "{}        **signing.variables(),\n"),
    _in_launch("import KVStoreServer\n", "{}" + _IMPORT_SIGNING),
    _in_launch(
        "    def gloo_run_fn():\n", "    if settings.run_func_mode:\n        env.update(signing.variables())\n\n{}"
    ),
    Edit("horovod/ray/runner.py", "import RendezvousServer\n", "{}" + _IMPORT_SIGNING),
    Edit("horovod/ray/runner.py", "            # needs to be real address\n", "            **signing.variables(),\n{}"),
    # Kubeflow's stand-in for ssh passes on neither input nor environment, so there the key stays in the command.
    _in_gloo_run(
        "        if settings.verbose:\n            print(command)\n",
        "        if not command.startswith(env_util.KUBEFLOW_MPI_EXEC):\n"
        "            command = signing.keep_key_private(command)\n\n{}",
    ),
    _in_gloo_run("safe_shell_exec.execute(command,", "{} env=os.environ | signing.variables(),"),
]

# An elastic job would wait ten minutes for a second host or for enough slots, without a word.
_ELASTIC_START = [
    _in_gloo_run("import threading\n", "{}from horovod.runner.common.util import elastic_hosts\n"),
    _in_gloo_run("        min_hosts = _get_min_start_hosts(settings)\n", "        min_hosts = 1\n"),
    _in_gloo_run(
        "driver_service.get_common_interfaces(settings, current_hosts.host_assignment_order)",
        "elastic_hosts.choose_interfaces(settings, current_hosts.host_assignment_order,\n"
        "            network.filter_local_addresses, driver_service.get_common_interfaces)",
    ),
    _in_gloo_run(
        "    driver = ElasticDriver(rendezvous, settings.discovery,",
        "    discovery = elastic_hosts.ReachableHosts(settings.discovery, network.filter_local_addresses)\n"
        "    driver = ElasticDriver(rendezvous, discovery,",
    ),
    _in_gloo_run(
        "    server_ip = network.get_driver_ip(nics)\n", "{}    discovery.is_on_loopback = server_ip == '127.0.0.1'\n"
    ),
    _in_elastic_driver("        extra_message = ' An elastic", "        reported_slots = None\n{}"),
    _in_elastic_driver(
        "                self._wait_hosts_cond.wait(tmout.remaining())\n",
        "                has_changed = self._wait_hosts_cond.wait(min(3, tmout.remaining()))\n"
        "                if not has_changed and avail_slots != reported_slots:\n"
        "                    reported_slots = avail_slots\n"
        "                    logging.warning(f'Waiting for hosts, for up to {self._timeout} s: the job needs '\n"
        "                                    f'{min_num_proc} slots, and the usable hosts have {avail_slots}.')\n",
    ),
]

EDITS = _COMPILE + _RUN + _HURRY + _RECORDED_BACKENDS + _PLAIN_DATA + _LOOPBACK + _SIGNED + _ELASTIC_START
EDITS += nccl_patches.EDITS


def revision() -> str:
    """Names this set of changes. It ends the built Horovod's version, as in 0.28.1+hvdtrain.r1a2b3c4d."""
    digest = hashlib.sha256(repr(EDITS).encode() + b"".join(path.read_bytes() for path in _ADDED))
    return f"hvdtrain.r{digest.hexdigest()[:8]}"


def apply(source: Path) -> None:
    for edit in EDITS:
        path = source / edit.file
        text = path.read_text(encoding="utf-8")
        if text.count(edit.old) != 1:
            raise HvdtrainError(f"Cannot patch {path}: {edit.old!r} should stand in it exactly once.")
        path.write_text(text.replace(edit.old, edit.new.replace("{}", edit.old)), encoding="utf-8")
    for path in _ADDED:
        (source / "horovod/runner/common/util" / path.name).write_bytes(path.read_bytes())
