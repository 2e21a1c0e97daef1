"""Carries out `hvdtrain install-horovod`: it builds a Horovod wheel, installs one, or does both."""

import shlex
import sysconfig
from pathlib import Path

import torch

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.install import build, patches, probe, source, toolchain, trial
from hvdtrain.install.process import PIP, run, tail
from hvdtrain.install.wheel import Unsuitable, Wheel, offered
from hvdtrain.system import files
from hvdtrain.system.resources import cache_folder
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
    """Builds Horovod and installs it, unless the present one works."""
    if sdist:
        source.verify(sdist)
    found = probe.examine()
    reason = reason_to_install(found, needs_nccl=bool(gpu), force=force)
    if found and not reason:
        _leave_alone(found)
        return
    say(str(reason))
    wheel = _built_wheel(sdist=sdist, gpu=gpu, force=force)
    with trial.unpacked(wheel) as folder:
        if failure := trial.allreduce_failure(_require_loading(folder), folder):
            raise HvdtrainError(
                f"{failure}\nNothing was installed. Run `hvdtrain doctor`, or build Horovod afresh with --force. "
                f"To install it all the same, give pip this wheel: {wheel.path}"
            )
    _put_in_place(wheel)


def build_for_nodes(destination: Path, *, sdist: Path | None, gpu: bool | None, force: bool) -> None:
    """Builds Horovod, and leaves its wheel in the folder `destination`. Nothing is installed."""
    if sdist:
        source.verify(sdist)
    _require_folder(destination)
    wheel = _built_wheel(sdist=sdist, gpu=gpu, force=force)
    with trial.unpacked(wheel) as folder:
        backends = _require_loading(folder).backends
    say(f"Wrote {wheel.copy_to(destination, backends)}")
    python = sysconfig.get_python_version()
    say(f"It has {', '.join(backends)}, and is for torch {torch.__version__} on Python {python}.")
    if "NCCL" not in backends and gpu is None:
        say("It cannot use GPUs, since this machine has none. For nodes with GPUs, build it with --gpu.")
    say(f"On each node, run: hvdtrain install-horovod --from {shlex.quote(str(destination.absolute()))}")


def install_from(place: Path, *, gpu: bool | None, force: bool) -> None:
    """Installs a wheel that `build_for_nodes` has made, once it has worked here. No compiler is needed."""
    needs_nccl = _wants_gpus(gpu)
    paths = offered(place, gpu=needs_nccl)
    with files.locked(cache_folder("horovod") / "install.lock"):  # a node's tasks may all run this at once
        found = probe.examine()
        is_working = found is not None and not found.problem
        if found and is_working and "+hvdtrain" not in found.version and not force:
            raise InputError(
                f"Horovod {found.version} works here, and hvdtrain did not build it, so it is left alone. "
                "To replace it with the wheel, add --force."
            )
        wheel = _first_suitable(place, paths, needs_nccl=needs_nccl)
        if is_working and wheel.is_installed() and not force:
            say(f"{wheel.path.name} is installed already.")
        else:
            _put_in_place(wheel)


def _wants_gpus(gpu: bool | None) -> bool:
    return torch.cuda.is_available() if gpu is None else gpu


def _leave_alone(found: probe.Installed) -> None:
    if failure := trial.allreduce_failure(found):
        raise HvdtrainError(f"{failure}\nRun `hvdtrain doctor`, or build Horovod afresh with --force.")
    say(f"Horovod {found.version} works, with {', '.join(found.backends)}. It is left alone.")
    say("`hvdtrain doctor` shows whether it suits this machine; --force replaces it.")


def _require_folder(destination: Path) -> None:
    """Makes the folder of --wheel, so that one which cannot be written is refused before the build, not after it."""
    with files.writing(destination, "--wheel"):
        if destination.suffix == ".whl" or (destination.exists() and not destination.is_dir()):
            raise InputError(f"--wheel {destination} must name a folder. The wheel gets a name of its own in it.")
    files.require_writable(destination / "horovod.whl", "--wheel")


def _built_wheel(*, sdist: Path | None, gpu: bool | None, force: bool) -> Wheel:
    """Returns a wheel for this machine's tools, from the cache or else from a new build."""
    tools = toolchain.find(gpu=_wants_gpus(gpu))
    backends = ["Gloo"]
    if tools.mpi:
        backends.append("MPI")
    if tools.cuda:
        backends.append("NCCL")
    if not tools.mpi:
        say(f"No MPI with headers was found; Gloo is enough. For MPI: {toolchain.install_command('mpi')}")
    path = None if force else build.cached_wheel(tools)
    if path:
        say(f"Using the wheel built earlier: {path}")
    else:
        say(f"Building Horovod {source.VERSION} with {', '.join(backends)} for torch {torch.__version__}.")
        path = build.build_wheel(sdist or source.download(), tools)
    try:
        return Wheel.read(path)
    except Unsuitable as refusal:
        raise HvdtrainError(f"{path} {refusal.cause} Build it afresh with --force.") from None


def _require_loading(folder: Path) -> probe.Installed:
    """Returns the description of a Horovod that was built here and is unpacked in `folder`, if it loads."""
    found = probe.examine_unpacked(folder)
    if found.problem:
        raise HvdtrainError(
            f"The new Horovod does not load: {found.problem}\nNothing was installed. {remedy_for(found.problem)}"
        )
    return found


def _first_suitable(place: Path, paths: list[Path], *, needs_nccl: bool) -> Wheel:
    """Returns the first of the wheels that works here, or raises one error that says what is wrong with each."""
    refusals = []
    for path in paths:
        try:
            wheel = Wheel.read(path)
            trial.require_suitable(wheel, needs_nccl=needs_nccl)
        except Unsuitable as refusal:
            refusals.append(refusal)
        else:
            return wheel
    if len(refusals) == 1:
        raise refusals[0]
    causes = [f"  - {refusal.path.name} {refusal.cause}" for refusal in refusals]
    remedies = dict.fromkeys(refusal.remedy for refusal in refusals)
    raise InputError(
        "\n".join([f"No wheel in {place} suits this machine, so nothing was installed:", *causes, *remedies])
    )


def _put_in_place(wheel: Wheel) -> None:
    """Has pip install the wheel. If pip fails, it puts the former Horovod back."""
    options = ("--force-reinstall", "--no-deps", "--no-index")
    worked, output = run(*PIP, "install", *options, wheel.path.absolute(), timeout=3600)  # a killed pip undoes nothing
    if not worked:
        raise HvdtrainError(f"pip could not install {wheel.path}:\n{tail(output)}")
    found = probe.examine()
    if found is None or found.problem or not wheel.is_installed():
        raise HvdtrainError(
            f"pip has installed {wheel.path.name}, but Python finds another Horovod, or none. "
            "Take any other out of PYTHONPATH and the working folder, and check pip's settings for a target or prefix."
        )
    say(f"Horovod {found.version} is installed, with {', '.join(found.backends)}.")
