"""The container's first process. It runs a command, and keeps the container alive until the workers have saved.

A container dies with its first process, and launchers exit, or kill their workers, within seconds of a signal. So a
stop signal goes to the workers, and to the command only once they have gone. The command `sshd` waits for a launcher
on another host.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

MOUNTED_KEY = Path("/ssh/id_rsa")  # the name that Kubeflow's MPI operator gives it, whatever its type
RANKS = {"HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "TORCHELASTIC_RUN_ID"}
STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
FLUSH_SECONDS = 2  # seconds for a launcher to pass on what its workers have printed


def adopt_key() -> None:
    """Copies the mounted ssh key to a private file, because ssh refuses a key that others can read."""
    key = Path.home() / ".ssh/job"
    key.parent.mkdir(mode=0o700, exist_ok=True)
    key.touch(mode=0o600)
    key.write_bytes(MOUNTED_KEY.read_bytes())
    public = subprocess.run(["ssh-keygen", "-y", "-P", "", "-f", key], capture_output=True, text=True)
    if public.returncode:
        raise OSError(f"{MOUNTED_KEY} is not a private key without a passphrase")
    key.with_suffix(".pub").write_text(public.stdout)
    key.with_name("job_hosts").write_text(f"hvdtrain {public.stdout}")


def workers() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if RANKS & process.environ().keys():
                found.append(process)
    return found


def supervise(command: list[str]) -> int:
    """Runs the command, passes stop signals to its workers, and returns the exit code once they have all ended."""
    requests: list[int] = []
    for number in STOPS:
        signal.signal(number, lambda number, _: requests.append(number))
    child = subprocess.Popen(command)
    code, passed_on, quiet_since, is_child_told = None, 0, time.monotonic() - FLUSH_SECONDS, False
    while code is None or workers():
        time.sleep(0.2)
        with contextlib.suppress(ChildProcessError):
            while True:  # reaps orphans too, which become this process's children
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if pid == child.pid:
                    code = os.waitstatus_to_exitcode(status)
        # Ctrl-C at a terminal has reached the command already, and must not end a shell.
        wanted = [number for number in requests if number != signal.SIGINT or not sys.stdin.isatty()]
        if wanted and (running := workers()):
            if len(wanted) > passed_on:
                for process in running:
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(wanted[-1])
            passed_on, quiet_since = len(wanted), time.monotonic()
        elif wanted and code is None and not is_child_told and time.monotonic() - quiet_since > FLUSH_SECONDS:
            os.kill(child.pid, signal.SIGTERM)
            is_child_told = True
    if code and (passed_on or is_child_told):
        return 143
    return 128 - code if code < 0 else code


def main(command: list[str]) -> int:
    if not command or command[0].startswith("-"):
        command = ["hvdtrain", *command]
    try:
        if command[0] == "sshd" or MOUNTED_KEY.exists():
            adopt_key()
    except OSError as error:
        print(f"{error}. Mount the job's ssh key as {MOUNTED_KEY}, readable by user {os.getuid()}.", file=sys.stderr)
        return 2
    try:
        return supervise(["/usr/sbin/sshd", "-D", "-e", *command[1:]] if command[0] == "sshd" else command)
    except (FileNotFoundError, PermissionError):
        print(
            f"There is no program called {command[0]}. Give a whole command, such as: hvdtrain doctor", file=sys.stderr
        )
        return 127


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
