"""Carries out `hvdtrain install-horovod`: it builds and installs Horovod if needed, and tests an allreduce."""

from pathlib import Path

import torch

from hvdtrain.errors import HvdtrainError
from hvdtrain.install import build, patches, probe, source, toolchain
from hvdtrain.install.process import PIP, run, tail
from hvdtrain.system.terminal import say


def reason_to_install(found: probe.Installed | None, *, needs_nccl: bool, force: bool) -> str | None:
    """Returns a sentence that says why Horovod must be installed, or None if the present one is to be left alone."""
    if found is None:
        return "Horovod is not installed."
    if found.problem:
        return f"Horovod {found.version} does not work: {found.problem}"
    if needs_nccl and "NCCL" not in found.backends:
        return f"Horovod {found.version} was built without NCCL."
    if "+hvdtrain" in found.version and not found.version.endswith(patches.revision()):
        return f"Horovod {found.version} was built by another version of hvdtrain."
    return f"Replacing Horovod {found.version}, as asked." if force else None


def remedy_for(problem: str) -> str:
    if "CXXABI_" in problem or "GLIBCXX_" in problem:
        return (
            "The compiler is newer than the system's libstdc++. Put the folder with the compiler's own on "
            "LD_LIBRARY_PATH, or build again with CXX set to the system's compiler."
        )
    return "Build it afresh with --force."


def install(*, sdist: Path | None, gpu: bool | None, force: bool) -> None:
    if sdist:
        source.verify(sdist)
    found = probe.examine()
    reason = reason_to_install(found, needs_nccl=bool(gpu), force=force)
    if found and not reason:
        _test_allreduce(found)
        say(f"Horovod {found.version} works, with {', '.join(found.backends)}. It is left alone.")
        say("`hvdtrain doctor` shows whether it suits this machine; --force replaces it.")
        return
    say(str(reason))
    tools = toolchain.find(gpu=torch.cuda.is_available() if gpu is None else gpu)
    backends = ["Gloo"]
    if tools.mpi:
        backends.append("MPI")
    if tools.cuda:
        backends.append("NCCL")
    if not tools.mpi:
        say(f"No MPI with headers was found; Gloo is enough. For MPI: {toolchain.install_command('mpi')}")
    wheel = None if force else build.cached_wheel(tools)
    if wheel:
        say(f"Using the wheel built earlier: {wheel}")
    else:
        say(f"Building Horovod {source.VERSION} with {', '.join(backends)} for torch {torch.__version__}.")
        wheel = build.build_wheel(sdist or source.download(), tools)
    worked, output = run(*PIP, "install", "--force-reinstall", "--no-deps", "--no-index", wheel)
    if not worked:
        raise HvdtrainError(f"pip could not install {wheel}:\n{tail(output)}")
    found = probe.examine()
    if found is None or found.problem:
        problem = found.problem if found else "Python does not find it"
        raise HvdtrainError(f"The new Horovod does not load: {problem}\n{remedy_for(problem or '')}")
    _test_allreduce(found)
    say(f"Horovod {found.version} is installed, with {', '.join(found.backends)}.")


def _test_allreduce(found: probe.Installed) -> None:
    """Runs a real allreduce under each controller that Horovod was built with, and raises if one fails."""
    trials = [(controller, 2) for controller in ("Gloo", "MPI") if controller in found.backends]
    if trials and "NCCL" in found.backends and torch.cuda.device_count() == 1:
        trials.append((trials[0][0], 1))  # two workers cannot share the GPU, so they add on the CPU
    for controller, workers in trials:
        trial = f"An allreduce on {'2 workers' if workers == 2 else 'the one GPU'}"
        if problem := probe.allreduce_problem(controller, workers):
            raise HvdtrainError(
                f"{trial} failed under {controller}:\n{tail(problem)}\n"
                "Run `hvdtrain doctor`, or build Horovod afresh with --force."
            )
        say(f"{trial} gives the right sum under {controller}.")
