"""Addresses with secrets work, and the secrets reach neither the screen nor a file."""

import base64
import contextlib
import http.server
import json
import shutil
import sys
import threading
import traceback
import warnings
from pathlib import Path

import pytest

import hvdtrain
from hvdtrain import Callback, InputError, TrainConfig
from hvdtrain.cli import main
from hvdtrain.storage import retries
from tests.support import jobs, pictures, shards, toy
from tests.support.tiers import extended

QUICK = ["--arch", "small_cnn", "--image-size", "16", "--epochs", "1", "--device", "cpu"]
LOGIN, QUERY = "me:Xyzzy/=,#'Xyzzy", "k=Xyzzy&until=9"


class Guarded(http.server.SimpleHTTPRequestHandler):
    """Serves files to those who have both the login and the query."""

    def do_GET(self):
        has_login = self.headers["Authorization"] == f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        if has_login and self.path.endswith(f"?{QUERY}"):
            super().do_GET()
        else:
            self.send_error(403)

    def log_message(self, *_):
        pass


class Tracking(http.server.BaseHTTPRequestHandler):
    """Gives MLflow's client one answer that suits all its requests, or else repeats the request in a refusal."""

    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        answer = {"experiment": {"experiment_id": "1"}, "run": {"info": {"run_id": "a" * 32, "experiment_id": "1"}}}
        body = f"Refused: {dict(self.headers)}" if self.server.refuses else json.dumps(answer)
        self.send_response(401 if self.server.refuses else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET
    log_message = Guarded.log_message


@contextlib.contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    with contextlib.chdir(folder):
        shards.write_tars("shards", "train", shards.noisy(40), 40)
        assert main(["--data", str(pictures.data_set(Path("data"))), *QUICK, "--output", "trained"]) == 0
    return folder


@pytest.fixture
def signed(published, monkeypatch, tmp_path):
    """Yields a function from a published file's name to its address, with the login and the query."""
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(retries, "FIRST_PATIENCE", 0.1)
    shutil.copytree(published / "data", "data")
    with serving(lambda *arguments: Guarded(*arguments, directory=published)) as server:
        yield lambda name: f"http://{LOGIN}@127.0.0.1:{server.server_port}/{name}?{QUERY}"


def files_with_secrets():
    return [str(path) for path in Path().rglob("*") if path.is_file() and b"Xyzzy" in path.read_bytes()]


@pytest.mark.parametrize("name", ["trained", "trained/best.pt"])
def test_load_opens_an_address_with_a_login_and_a_signature(name, signed, published):
    assert hvdtrain.load(signed(name)).classes == hvdtrain.load(published / "trained").classes
    assert not files_with_secrets()


@pytest.mark.parametrize(
    "call",
    [
        lambda address: hvdtrain.load(address),
        lambda address: hvdtrain.load(Path(address)),
        lambda address: hvdtrain.load(address.replace("until=9", "until=8")),
        lambda address: hvdtrain.load(address.replace("http", "ftp")),
        lambda address: TrainConfig(epochs=address),
        lambda address: TrainConfig(model_kwargs=[address]),
        lambda address: TrainConfig(mean=address),
        lambda address: TrainConfig(log_dir=address),
        lambda address: hvdtrain.Trainer(TrainConfig(arch=address, device="cpu")).fit(),
        lambda address: hvdtrain.Trainer(TrainConfig(data=address, device="cpu")).fit(),
    ],
)
def test_an_error_from_python_shows_no_secret(call, signed):
    with pytest.raises(InputError) as caught:
        call(signed("missing.pt"))
    assert "Xy" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "command",
    [
        "URL",
        "--data data URL",
        "--no-such-flag=URL",
        "--config URL",
        "--config=URL",
        "--epochs URL",
        "--mean URL",
        "--arch URL",
        "--recipe URL",
        "--defaults-of URL",
        "--model-kwargs URL",
        "--model-kwargs source=URL",
        "--data URL",
        "--output URL",
        "--dry-run --workers URL",
        "--dry-run --workers 2 --calibration URL",
        "eval --data data --weights URL",
        "predict data --weights URL --output URL",
        "export --weights URL --output URL",
        "pack data URL",
        "report URL",
        "doctor URL",
    ],
)
def test_a_mistaken_command_gets_one_message_without_the_secrets(command, signed, capsys):
    assert main([word.replace("URL", signed("missing")) for word in command.split()]) == 2
    out, err = capsys.readouterr()
    assert err.startswith("hvdtrain: error: ") and "Xy" not in out + err and not files_with_secrets()


def test_a_run_from_signed_addresses_leaves_them_in_no_file_and_not_with_wandb(signed, capfd, monkeypatch):
    words = ["--data", signed("shards/train-000.tar"), f"--weights={signed('trained/best.pt')}", *QUICK]
    words += ["--wandb", "tests", "--mlflow", "--output", "run"]
    monkeypatch.setattr(sys, "argv", ["hvdtrain", *words])
    monkeypatch.setattr(sys, "exit", sys.exit)  # W&B replaces it for good.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")
    assert main() == main(["report", "run"]) == main(["export", "--weights", "run/last.pt", "-o", "a.safetensors"]) == 0
    assert sys.argv[1:] == words
    said = "".join(capfd.readouterr())
    assert "has failed" not in said and "Xyzzy" not in said and not files_with_secrets()
    assert b"--weights=http://***@127.0.0.1" in next(Path("run/wandb").glob("offline-run-*/*.wandb")).read_bytes()


@pytest.mark.parametrize(("refuses", "expected"), [(False, "View run"), (True, "Mlflow has failed")])
def test_mlflow_shows_its_server_without_the_login(refuses, expected, capfd, monkeypatch):
    with serving(Tracking) as server:
        server.refuses = refuses
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:Xyzzy@127.0.0.1:{server.server_port}")
        toy.trainer("run", mlflow="tests", max_steps=1).fit()
    said = "".join(capfd.readouterr())
    assert expected in said and "Xyzzy" not in said and base64.b64encode(b"me:Xyzzy").decode() not in said


@pytest.mark.parametrize(
    "uri", ["sqlite://me:Xyzzy@db/a", "sqlite://me:a@Xyzzy/Xyzzy@db/a", "sqlite://me:[Xyzzy]@db/a"]
)
def test_mlflows_notice_shows_a_wrong_database_without_its_password(uri, capfd, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    toy.trainer("run", mlflow="tests", max_steps=1).fit()
    said = capfd.readouterr().err
    assert "Mlflow has failed" in said and "***" in said and "Xyzzy" not in said


def test_a_failed_runs_status_holds_no_secret(monkeypatch):
    class Upload(Callback):
        def on_step(self, trainer):
            raise PermissionError("https://host/a?sig=Xyzzy refuses XyzzyPlugh")

    monkeypatch.setenv("UPLOAD_TOKEN", "XyzzyPlugh")
    with pytest.raises(PermissionError) as caught:
        toy.trainer("run", callbacks=[Upload()]).fit()
    assert jobs.status("run")["message"] == f"PermissionError: {caught.value}"
    assert str(caught.value) == "https://host/a?sig=*** refuses ***"


@pytest.mark.parametrize("setting", [{"model_kwargs": {"token": "XyzzyPlugh"}}, {"mlflow": "http://me:Xyzzy@host"}])
def test_a_setting_that_would_store_a_secret_is_refused(setting, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "XyzzyPlugh")
    with pytest.raises(InputError, match="holds a login, a signature or a token"):
        toy.trainer("run", **setting)


def test_two_addresses_that_differ_only_in_their_queries_are_refused(signed, capsys):
    first, second = (f"{signed('download')}&file={number}" for number in (1, 2))
    assert main(["--train-dir", first, f"--val-dir={second}"]) == 2
    assert "/download is given with two different queries" in capsys.readouterr().err
    with pytest.raises(InputError, match="two different queries"):
        TrainConfig(weights=first, teacher_weights=second)


SCRIPT = """
import warnings
import hvdtrain
from tests.support import toy

class Trouble(hvdtrain.Callback):
    def on_step(self, trainer):
        warnings.warn("https://me:Xyzzy@host/slow is slow")
        raise ConnectionError("https://me:Xyzzy@host/gone") from OSError("https://host/cause?token=Xyzzy")

toy.trainer("run", callbacks=[Trouble()]).fit()
"""


@pytest.mark.launch
@pytest.mark.parametrize("workers", [1, extended(2)])
def test_a_scripts_warnings_and_its_traceback_with_its_own_lines_show_no_secret(workers):
    Path("script.py").write_text(SCRIPT)
    output = jobs.run([*jobs.launcher(workers), *jobs.interpreter(fresh=True), "script.py"], expect=1)
    expected = ["***@host/slow", 'ConnectionError("https://***@host/gone")', "cause?token=***"]
    assert all(part in output for part in expected) and "Xyzzy" not in output, output
    assert files_with_secrets() == ["script.py"]


@pytest.mark.extended
@pytest.mark.launch
def test_launched_workers_open_a_configs_address_and_show_no_secret(signed, capfd):
    def work(config, address):
        classes = hvdtrain.load(config.weights).classes
        warnings.warn(address, stacklevel=1)
        raise LookupError(f"{address} has {len(classes)} classes")

    address = signed("trained/best.pt")
    with pytest.raises(LookupError, match="has 3 classes") as caught:
        hvdtrain.launch(work, workers=2, args=[TrainConfig(weights=address), address])
    said = "".join([*capfd.readouterr(), *traceback.format_exception(caught.value)])
    assert "UserWarning: http://***@127.0.0.1" in said and "Xyzzy" not in said
