"""The installed Horovod's elastic services, started here on loopback, take plain data only."""

import contextlib
import http.client
import os
import pickle
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from horovod.runner.common.util import codec, network, signing
from horovod.runner.elastic.rendezvous import create_rendezvous_handler
from horovod.runner.elastic.worker import HostUpdateResult, WorkerNotificationClient, WorkerNotificationService
from horovod.runner.http.http_server import RendezvousHTTPServer

KEY = b"k" * 32


class Planted:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.fixture
def launcher():
    """The launcher's handler, with a list in place of the driver. Yields that list and a way to send requests."""
    registered = []
    driver = SimpleNamespace(register_worker_server=lambda *worker: registered.append(worker))
    with RendezvousHTTPServer(("127.0.0.1", 0), create_rendezvous_handler(driver), 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def request(method, body=None):
            with contextlib.closing(http.client.HTTPConnection(*server.server_address, timeout=10)) as connection:
                request = method, "/worker_addresses/host:0", codec.dumps_base64(body, False) if body else b""
                connection.request(*request, {signing.HEADER: signing.signature(server.key, *request)})
                return connection.getresponse().status

        yield registered, request
        server.shutdown()


def test_a_registration_is_accepted_and_its_key_kept_secret(launcher):
    registered, request = launcher
    assert request("PUT", ({"lo": [("127.0.0.1", 1234)]}, KEY)) == 200
    assert registered == [("host", 0, {"lo": [("127.0.0.1", 1234)]}, KEY)]
    assert request("GET") == 404


def test_an_object_in_a_registration_is_not_built(launcher):
    registered, request = launcher
    with pytest.raises(ConnectionError):
        request("PUT", (Planted(), KEY))
    assert not registered
    assert not Path("ran").exists()


def test_an_object_in_a_signed_notification_or_its_reply_is_not_built():
    updates = []
    service = WorkerNotificationService(KEY, "lo", SimpleNamespace(handle_hosts_updated=lambda *u: updates.append(u)))
    try:
        client = WorkerNotificationClient(service.addresses(), KEY, 0)
        for change in HostUpdateResult.__members__.values():
            client.notify_hosts_updated(5, change)
        assert updates == [(5, 0), (5, 1), (5, 2), (5, 3)]
        with pytest.raises(Exception, match="unpack"):  # the service hangs up without an answer
            client._send(Planted())
        service._handle = lambda *_: Planted()
        with pytest.raises(pickle.UnpicklingError, match="only plain data"):
            client._send(network.PingRequest())
    finally:
        service.shutdown()
    assert not Path("ran").exists()
