"""MLflow's own client, against a mock of its server on loopback that can refuse, fail and fall silent."""

import http.server
import json
import random
import socket
import threading
from pathlib import Path

import pytest

from hvdtrain import Callback
from hvdtrain.reporting import mlflow_dashboard
from tests.support import jobs, toy

TIMEOUT = 60


class Tracking(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, call = self.server, self.path.partition("?")[0].partition("/mlflow/")[2]
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        server.is_awake.wait(TIMEOUT)
        status, answer = server.answers.get(call) or server.answers["*"]
        if status != 200:
            server.failures.release()
        elif call == "runs/log-batch":
            server.metrics += request.get("metrics", [])
        elif call == "runs/update":
            server.states.append(request["status"])
        if status is None:  # the connection just ends
            return
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def handle(self):
        if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":  # a TLS handshake, which may hold no line break
            self.connection.recv(1 << 16)
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def log_message(self, *_):
        pass


WORKING = 200, {"experiment": {"experiment_id": "1"}, "run": {"info": {"run_id": "a" * 32, "experiment_id": "1"}}}


@pytest.fixture
def server(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Tracking) as server:
        server.answers, server.metrics, server.states = {"*": WORKING}, [], []
        server.is_awake, server.failures = threading.Event(), threading.Semaphore(0)
        server.is_awake.set()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # or the client itself tries for four minutes
        monkeypatch.setattr(mlflow_dashboard, "_RETRY_SECONDS", 0.02)
        yield server
        server.is_awake.set()
        for thread in threading.enumerate():
            if thread.name == "mlflow":
                thread.join(TIMEOUT)
        server.shutdown()


class AtStep(Callback):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_step(self, trainer):
        if trainer.step == self._step:
            self._action()


def train(*callbacks):
    assert toy.trainer("run", mlflow="mine", epochs=1, callbacks=callbacks).fit().step == 7


def assert_has_the_whole_run(server):
    losses = [(int(x["step"]), x["value"]) for x in server.metrics if x["key"] == "train/loss"]
    assert losses == [(record["step"], record["loss"]) for record in jobs.records("run", "step")]
    assert server.states[-1] == "FINISHED"


def test_a_refusal_is_one_message_with_the_remedy(server, capsys):
    server.answers = {
        "experiments/get-by-name": (404, {"error_code": "RESOURCE_DOES_NOT_EXIST"}),
        "*": (403, {"error_code": "PERMISSION_DENIED", "message": "Permission denied"}),
    }
    train()
    (message,) = capsys.readouterr().err.splitlines()
    assert "denies access to the experiment mine" in message and "MLFLOW_TRACKING_TOKEN" in message


def test_an_address_that_is_not_mlflows_is_not_taken_for_an_outage(server, capsys):
    server.answers = {"*": (404, "No such page")}
    train()
    (message,) = capsys.readouterr().err.splitlines()
    assert "Mlflow has failed" in message and "No such page" in message


def test_a_failed_tls_handshake_is_not_taken_for_an_outage(server, capsys, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"https://127.0.0.1:{server.server_port}")
    train()
    (message,) = capsys.readouterr().err.splitlines()
    assert "Mlflow has failed" in message and "SSL" in message


@pytest.mark.parametrize(("call", "status"), [("*", None), ("runs/log-batch", 502), ("runs/log-batch", 503)])
def test_after_an_outage_the_server_gets_every_value(server, capsys, call, status):
    def recover():
        assert all(server.failures.acquire(timeout=TIMEOUT) for _ in range(3))
        server.answers = {"*": WORKING}

    server.answers[call] = status, {}
    train(AtStep(5, recover))
    assert_has_the_whole_run(server)
    (message,) = capsys.readouterr().err.splitlines()
    assert "MLflow is out of reach" in message


def test_training_goes_on_while_the_server_is_silent(server):
    def wake():
        assert server.states == []
        server.is_awake.set()

    server.is_awake.clear()
    train(AtStep(7, wake))
    assert_has_the_whole_run(server)


def test_a_run_ends_though_the_server_stays_silent(server, monkeypatch, capsys):
    monkeypatch.setattr(mlflow_dashboard, "_SECONDS_TO_CLOSE", 0.1)
    server.is_awake.clear()
    train()
    assert jobs.status("run")["state"] == "finished"
    assert "metrics.jsonl has all the values" in capsys.readouterr().err


def test_the_clients_retries_leave_the_runs_random_numbers_alone(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    server.answers = {"*": (503, {})}
    server.is_awake.clear()
    dashboard = mlflow_dashboard.Mlflow(Path(), "mine", {})
    dashboard.open(0)
    before = random.getstate()
    server.is_awake.set()
    assert all(server.failures.acquire(timeout=TIMEOUT) for _ in range(4))
    server.answers = {"*": WORKING}
    dashboard.close(0)
    assert random.getstate() == before
