"""Runs the rendezvous server that horovodrun would, for Gloo workers started in another way. It imports Horovod."""

import contextlib
import secrets
import threading
from collections import Counter
from collections.abc import Iterator, Sequence

from horovod.runner import gloo_run
from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from hvdtrain.cluster.engines.network import LOOPBACK, interface_variables


@contextlib.contextmanager
def meeting(own_address: str, addresses: Sequence[str]) -> Iterator[list[dict[str, str]]]:
    """Serves a Gloo rendezvous during the block, and yields each worker's environment variables.

    `addresses` has one entry for each worker, and workers on the same host must be adjacent in it.
    """
    is_local = set(addresses) == {own_address}
    if len(set(addresses)) == 1:  # the workers reach each other on loopback, even if this process is elsewhere
        addresses = [LOOPBACK] * len(addresses)
    slots = get_host_assignments([HostInfo(*host) for host in Counter(addresses).items()], len(addresses))
    with RendezvousHTTPServer((LOOPBACK if is_local else "", 0), RendezvousHandler, verbose=0) as server:
        server.key = secrets.token_hex(32)  # see install/signing.py
        server.init(slots)
        shared = {
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": LOOPBACK if is_local else own_address,
            "HOROVOD_GLOO_RENDEZVOUS_PORT": str(server.server_port),
            "HOROVOD_RENDEZVOUS_KEY": server.key,
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield [shared | gloo_run.create_slot_env_vars(slot) for slot in slots]
        finally:
            server.shutdown()


@contextlib.contextmanager
def local_meeting(workers: int) -> Iterator[list[dict[str, str]]]:
    with meeting(LOOPBACK, [LOOPBACK] * workers) as variables:
        yield [own | interface_variables(LOOPBACK) for own in variables]
