"""Starts real jobs, and ends whatever they leave behind."""

import contextlib
import functools
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from tests.support.needs import has_mpi, need

# One worker, a launch on each engine, and one with more workers than a step has micro-batches.
LAUNCHES = {"1": (1, "any"), "2": (2, "gloo"), "3": (3, "any"), "3 under torchrun": (3, "torchrun"), "5": (5, "any")}
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
_PRELOADED = Path(__file__).with_name("preloaded.py")
may_launch = True  # conftest.py sets it for each test, which keeps launches out of `make test-fast`
_interpreter = None


@contextlib.contextmanager
def preloading():
    """Inside, `interpreter` gives forks of one process that has imported torch. It starts on first use."""
    global _interpreter
    with contextlib.ExitStack() as cleanup:
        environment = dict(os.environ)

        @functools.cache
        def start():
            path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "socket")
            command = ["env", "-i", *map("=".join, (environment | _NO_GPUS).items()), sys.executable, _PRELOADED]
            server = cleanup.enter_context(subprocess.Popen([*command, "--serve", path], stdin=subprocess.DEVNULL))
            cleanup.callback(server.kill)
            while not path.exists():
                assert server.poll() is None
                time.sleep(0.01)
            return [sys.executable, "-S", _PRELOADED, path]

        _interpreter = start
        yield
    _interpreter = None


def interpreter(fresh=False):
    """Only a `fresh` one is its launcher's own child."""
    assert may_launch, "mark this test with pytest.mark.launch"
    return [sys.executable] if fresh or not _interpreter else _interpreter()


def python(module, *arguments, fresh=False):
    return [*interpreter(fresh), "-m", module, *arguments]


def launcher(workers, how="any", fresh=False):
    """`any` is plain mpirun where there is one."""
    if how == "any":
        if workers == 1:
            return []
        how = "mpirun" if has_mpi() else "gloo"
    if how == "torchrun":
        address = ["--master-addr", "127.0.0.1", "--master-port", _free_port()]
        return python("torch.distributed.run", "--nproc-per-node", workers, *address, "--no-python", fresh=fresh)
    if how != "gloo":
        need(has_mpi(), "Open MPI, and Horovod built with it")
    if how == "mpirun":
        return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", workers]
    return [*horovodrun(fresh or how == "mpi"), "-np", workers, f"--{how}"]


def horovodrun(fresh=False):
    return ["horovodrun"] if fresh else [*interpreter(), Path(sys.executable).with_name("horovodrun")]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def sharing_a_gpu(always=False):
    """The words that let two workers use one GPU, by default if there is only one: NCCL takes them for two hosts."""
    script = 'export NCCL_HOSTID="worker$$" NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1; exec "$@"'
    return ["sh", "-c", script, "sh"] if always or torch.cuda.device_count() == 1 else []


def nccl_log(folder):
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL", "NCCL_DEBUG_FILE": f"{folder}/nccl-%p.log"}


def has_called_nccl(folder):
    return any("AllReduce" in log.read_text() for log in Path(folder).glob("nccl-*.log"))


class Job:
    """A command in the background. Use it in a `with` block."""

    def __init__(self, command, cwd=None, env=None, gpus=False):
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        self._mark = secrets.token_hex(8)  # finds this job's processes, orphans too
        visible = {} if gpus else _NO_GPUS
        with open(self._log.name, "a") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=cwd,
                env=os.environ | visible | (env or {}) | {"HVDTRAIN_TEST_JOB": self._mark},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.final_output = self.output
        self._log.close()

    @property
    def output(self):
        return self.final_output if self._log.closed else Path(self._log.name).read_text(errors="replace")

    @property
    def code(self):
        return self.process.poll()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("HVDTRAIN_TEST_JOB") == self._mark:
                    found.append(process)
        return found

    def kill(self):
        while alive := self.processes():
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.02)
        self.process.wait()

    def until(self, condition, timeout=120, *, must_run=True):
        deadline = time.monotonic() + timeout
        while True:
            has_ended = self.code is not None
            if found := condition():
                return found
            assert not (must_run and has_ended), f"the job ended early, with {self.code}:\n{self.output}"
            assert time.monotonic() < deadline, f"still waiting after {timeout} s:\n{self.output}"
            time.sleep(0.05)

    def finish(self, timeout=180):
        """Waits until the launcher and all that it started have gone."""
        self.until(lambda: self.code is not None and not self.processes(), timeout, must_run=False)
        return self


def run(command, *, expect=0, timeout=180, **options):
    with Job(command, **options) as job:
        job.finish(timeout)
    assert job.code == expect, f"exit code {job.code}:\n{job.output}"
    return job.output


def results_of(module, *arguments, launch, folder):
    """Runs a script of tests/workers/ under one of `LAUNCHES`, and returns what each rank has saved."""
    workers, how = LAUNCHES[launch]
    run([*launcher(workers, how), *python(module, *arguments)], cwd=folder)
    return [load(folder / f"rank{rank}.pt") for rank in range(workers)]


class SharedLaunches:
    """Maps a launch's name to its results. A launch runs when a test first asks for it, and only once."""

    def __init__(self, launch):
        self._launch = launch
        self._results, self._errors = {}, {}

    def __getitem__(self, name):
        if name in self._errors:
            raise self._errors[name]
        if name not in self._results:
            try:
                self._results[name] = self._launch(name)
            except Exception as error:
                self._errors[name] = error
                raise
        return self._results[name]


def hvdtrain(workers, *arguments, how="any", **options):
    return run([*launcher(workers, how), *python("hvdtrain", *arguments)], **options)


def records(folder, event):
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    parsed = [json.loads(line) for line in lines if line.endswith("\n")]
    return [record for record in parsed if record["event"] == event]


def status(folder):
    return json.loads(Path(folder, "status.json").read_text())


def load(path):
    return torch.load(path, weights_only=True)
