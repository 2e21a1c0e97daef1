"""The installed Horovod's rendezvous, started here on loopback, takes only requests signed with the job's key."""

import contextlib
import http.client
import os
import sys
from pathlib import Path

import pytest
from horovod.runner.common.util import signing
from horovod.runner.http.http_server import KVStoreServer

from hvdtrain.cluster.engines.rendezvous import local_meeting
from tests.support import jobs


def ask(port, method, path, body=b"", signature=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request(method, path, body, {signing.HEADER: signature} if signature else {})
        response = connection.getresponse()
        return response.status, response.read()


def ask_signed(port, key, *request):
    return ask(port, *request, signing.signature(key, *request))


@pytest.fixture
def rendezvous():
    """Its port and key. It holds b"first" at /global/0."""
    with local_meeting(2) as (variables, _):
        port, key = int(variables["HOROVOD_GLOO_RENDEZVOUS_PORT"]), variables[signing.VARIABLE]
        assert ask_signed(port, key, "PUT", "/global/0", b"first")[0] == 200
        yield port, key
        assert ask_signed(port, key, "GET", "/global/0", b"") == (200, b"first")


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "HEAD"])
def test_a_request_without_the_key_is_refused(rendezvous, method, caplog):
    port, _ = rendezvous
    with local_meeting(2) as (another_job, _):
        others = signing.signature(another_job[signing.VARIABLE], method, "/global/0", b"")
    for signature in (None, "a b c", "\xe9 \xe9 \xe9", others):
        status, content = ask(port, method, "/global/0", b"", signature)
        assert status == 403
        assert b"first" not in content
    assert caplog.text.count("not signed with this job's key") == 1


def test_a_signature_is_good_for_one_request_and_only_once(rendezvous):
    port, key = rendezvous
    signature = signing.signature(key, "PUT", "/global/1", b"mine")
    for request in (("PUT", "/global/0", b"mine"), ("PUT", "/global/1", b"evil"), ("DELETE", "/global/1", b"mine")):
        assert ask(port, *request, signature)[0] == 403
    assert [ask(port, "PUT", "/global/1", b"mine", signature)[0] for _ in range(2)] == [200, 403]


def test_the_store_of_horovod_run_is_guarded_too():
    port = (store := KVStoreServer(verbose=0)).start_server("127.0.0.1")
    try:
        assert ask(port, "PUT", "/runfunc/func")[0] == 403
        assert ask_signed(port, signing.job_key(), "GET", "/runfunc/func", b"")[0] == 404
    finally:
        store.shutdown_server()


@pytest.mark.extended
@pytest.mark.launch
@pytest.mark.parametrize("how", ["gloo", "mpi"])
def test_horovod_run_still_sends_a_function_and_gets_its_results(how):
    jobs.launcher(2, how)  # which skips without MPI
    function = "lambda: os.environ.get('HOROVOD_RANK') or os.environ['OMPI_COMM_WORLD_RANK']"
    program = f"import horovod, os; print(horovod.run({function}, num_proc=2, use_{how}=True))"
    assert "['0', '1']" in jobs.run([sys.executable, "-c", program])


@pytest.mark.launch
def test_the_key_reaches_local_and_remote_workers_but_is_in_no_command_line():
    """This ssh runs the command here, as a remote shell would: with its input, but without its environment."""
    Path("ssh").write_text(
        '#!/bin/sh\necho "$@" >> commands\nfor last; do :; done\nexec env -i PATH="$PATH" sh -c "$last"\n'
    )
    Path("ssh").chmod(0o755)
    where = ["-H", "localhost:1,127.0.0.2:1", "--network-interface", "lo", "--disable-cache", "--verbose"]
    worker = ["sh", "-c", f'echo "${signing.VARIABLE}" > key$HOROVOD_RANK']
    path = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    output = jobs.run([*jobs.launcher(2, "gloo"), *where, *worker], env=path)
    (key,) = {Path(f"key{rank}").read_text().strip() for rank in range(2)}
    assert len(key) == 64
    assert "HOROVOD_RANK=1" in Path("commands").read_text()
    assert "HOROVOD_RANK=0" in output, "--verbose shows the commands"
    assert key not in output + Path("commands").read_text()
