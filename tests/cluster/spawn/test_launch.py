"""`hvdtrain.launch`, from a script and from a real Jupyter kernel."""

import os
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

import hvdtrain
from tests.support import jobs

TWICE_AND_THEN_AN_ERROR = """
import hvdtrain, os

class Mine(Exception):
    pass

def rank():
    print("I am", os.environ["HOROVOD_RANK"])
    return os.environ["HOROVOD_RANK"], os.getpid()

def broken():
    import time
    if os.environ["HOROVOD_RANK"] == "1":
        raise Mine("no luck")
    time.sleep(600)

first, second = hvdtrain.launch(rank, workers=2), hvdtrain.launch(rank, 3)
print("results", first[0], second[0], first != second)
try:
    hvdtrain.launch(broken, workers=2)
except Mine as error:
    print("caught", error, *error.__notes__)
"""

TRAINING = """
import hvdtrain

def train(output, **settings):
    from tests.support import toy
    trainer = toy.trainer(output, **settings)
    return trainer.fit(), trainer.world_size, trainer.model
"""


def assert_all_was_shown(text):
    assert text.count("I am 0") == text.count("[1] I am 1") == 2 and "[2] I am 2" in text
    assert "results 0 0 True" in text and "caught no luck It was raised on worker 1" in text and "in broken" in text


@pytest.mark.extended
@pytest.mark.launch
def test_from_a_script():
    ending = """
import torch
from tests.support import toy
sizes = {"batch_size": 4, "global_batch_size": 8, "max_steps": 3}
result, workers, model = hvdtrain.launch(lambda: train("two", **sizes), workers=2)
torch.testing.assert_close(model.state_dict(), train("one", **sizes)[2].state_dict())
print("trained", result.step, "steps on", workers)

class Breaking(hvdtrain.Callback):
    def on_step(self, trainer):
        assert trainer.rank == 0, "in a callback"

hvdtrain.launch(lambda: train("broken", callbacks=[Breaking()]), workers=2)
"""
    Path("script.py").write_text(TWICE_AND_THEN_AN_ERROR + TRAINING + ending)
    text = jobs.run([*jobs.interpreter(), "script.py"], expect=1)  # which waits until no process is left
    assert_all_was_shown(text)
    assert "trained 3 steps on 2" in text and "AssertionError: in a callback\nIt was raised on worker 1" in text


@pytest.mark.extended
@pytest.mark.launch
def test_from_a_jupyter_kernel_and_an_interrupt_saves_and_leaves_no_process(monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", os.getcwd())
    manager, client = start_new_kernel(env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    kernel, workers = psutil.Process(manager.provisioner.pid), []

    def cell(code):
        shown = []

        def show(message):
            shown.append(message["content"].get("text", ""))
            if "loss" in shown[-1] and not workers:
                workers.extend(kernel.children(recursive=True))
                manager.interrupt_kernel()

        return client.execute_interactive(code, output_hook=show, timeout=150)["content"], "".join(shown)

    try:
        assert_all_was_shown(cell(TWICE_AND_THEN_AN_ERROR)[1])
        reply, text = cell(TRAINING + "hvdtrain.launch(lambda: train('run', epochs=10_000), workers=2)")
        assert reply["ename"] == "KeyboardInterrupt" and "Stopped and saved" in text
        assert jobs.status("run")["state"] == "stopped"
        assert len(workers) >= 2 and not kernel.children(recursive=True) and not any(x.is_running() for x in workers)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.launch
def test_workers_end_when_their_caller_is_killed():
    code = "import hvdtrain, time; hvdtrain.launch(lambda: (print('waiting'), time.sleep(600)), 2)"
    with jobs.Job([sys.executable, "-c", code]) as job:
        job.until(lambda: job.output.count("waiting") == 2)
        job.process.kill()
        assert job.finish(30).code == -signal.SIGKILL


@pytest.mark.parametrize(
    ("function", "workers", "message"),
    [
        (None, 2, "takes a function"),
        (print, 0, "from 1 to 256"),
        (threading.Lock().acquire, 1, "cannot be sent to the workers"),
        (threading.Lock, 1, "result cannot be sent back"),
        (lambda: hvdtrain.launch(print, 2), 1, "called in a worker"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 1, "Worker 0 was killed by SIGKILL"),
        (lambda: sys.exit(3), 1, "exited with code 3"),
        (sys.exit, 1, "no result"),
    ],
)
def test_what_goes_wrong_gets_one_message(function, workers, message):
    with pytest.raises(hvdtrain.HvdtrainError, match=message):
        hvdtrain.launch(function, workers)


def test_arguments_and_output_of_any_size_pass(capsys):
    assert hvdtrain.launch(lambda text: print(text, end="") or text, 1, args=["é" * 200_000]) == "é" * 200_000
    assert capsys.readouterr().out == "é" * 200_000
