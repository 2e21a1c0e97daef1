"""Runs helper programs such as pip and the compiler, and captures their output."""

import subprocess
import sys
from collections.abc import Mapping

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")


def run(
    *command: object, stdin: str = "", timeout: float = 120, env: Mapping[str, str] | None = None
) -> tuple[bool, str]:
    """Runs a command, and returns whether it succeeded and all its output.

    A missing program or a timeout is a failure.
    """
    try:
        done = subprocess.run(
            [str(word) for word in command],
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=timeout,
            env=env,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return done.returncode == 0, done.stdout.strip()


def tail(output: str, lines: int = 12) -> str:
    return "\n".join(f"    {line}" for line in output.splitlines()[-lines:])
