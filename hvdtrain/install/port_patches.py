"""The edits that guard Horovod's ports: plain data only, loopback on one host, and signed requests."""

from functools import partial

from hvdtrain.install.edit import Edit

_IMPORT_PLAIN_DATA = "from horovod.runner.common.util import plain_data\n"
_IMPORT_SIGNING = "from horovod.runner.common.util import signing\n"

_in_gloo_run = partial(Edit, "horovod/runner/gloo_run.py")
_in_http_client = partial(Edit, "horovod/runner/http/http_client.py")
_in_http_server = partial(Edit, "horovod/runner/http/http_server.py")
_in_http_store = partial(Edit, "horovod/common/gloo/http_store.cc")
_in_launch = partial(Edit, "horovod/runner/launch.py")
_in_mpi_run = partial(Edit, "horovod/runner/mpi_run.py")
_in_network = partial(Edit, "horovod/runner/common/util/network.py")
_in_ports = partial(Edit, "horovod/runner/util/network.py")
_in_rendezvous = partial(Edit, "horovod/runner/elastic/rendezvous.py")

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

EDITS = _PLAIN_DATA + _LOOPBACK + _SIGNED
