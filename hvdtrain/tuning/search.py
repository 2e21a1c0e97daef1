"""Implements `hvdtrain.tune`, which runs trials of several workers each on Ray Tune and stops the poor ones early."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils import _pytree as pytree

from hvdtrain.cluster import launcher
from hvdtrain.cluster.start import import_problem
from hvdtrain.config import TrainConfig
from hvdtrain.errors import HvdtrainError, InputError, did_you_mean, extra
from hvdtrain.plan import randomness
from hvdtrain.redaction.output import redacting
from hvdtrain.redaction.text import redacted
from hvdtrain.run.best import criterion
from hvdtrain.system import files, seeding
from hvdtrain.system.address import require_local

_SET_FOR_EACH_TRIAL = ("output", "checkpoint_format", "log_dir")  # each trial has its own
_RESTARTS = 3


@redacting()
def tune(
    config: TrainConfig,
    space: Mapping[str, Any],
    *,
    train: Callable[..., Any] | None = None,
    trials: int = 1,
    workers: int = 1,
    cpus_per_worker: float | None = None,
    grace_epochs: int = 1,
) -> Any:
    """Searches `space` for the best settings on Ray Tune, and returns Ray's ResultGrid.

    Each trial runs on `workers` workers, and ASHA may stop it after `grace_epochs`. Calling it again with the same
    `config.output` resumes the search. docs/tuning.md describes the other arguments.
    """
    counts = {"trials": trials, "workers": workers, "grace_epochs": grace_epochs}
    _check_arguments(config, space, train, counts, cpus_per_worker)
    metric, mode = criterion(config)
    ray_tune = extra("ray.tune", "ray", "tune()")
    from hvdtrain.tuning.asha import Asha
    from hvdtrain.tuning.trial import Search, run_trial

    stamp = time.strftime("%Y%m%d-%H%M%S")
    require_local(config.output, "A search's output")
    folder = Path(config.output or f"runs/tune-{stamp}").resolve()
    ray_folder = folder / "ray" / f"{stamp}-{secrets.token_hex(2)}"
    files.require_writable(ray_folder / "tuner.pkl")
    with _ray() as (ray, is_ours):
        have = ray.cluster_resources()
        bundle = {"CPU": cpus_per_worker or 1}
        if config.device == "cuda" or (config.device == "auto" and have.get("GPU")):
            share = max(1, have.get("CPU", 1) // have["GPU"]) if have.get("GPU") else 1  # for its loaders
            bundle = {"CPU": cpus_per_worker or share, "GPU": 1}
        for kind, amount in bundle.items():
            if is_ours and workers * amount > have.get(kind, 0):  # a cluster of the user's may still grow
                raise InputError(
                    f"A trial needs {workers * amount:g} {kind}s, and this machine has {have.get(kind, 0):g}. "
                    "Lower workers or cpus_per_worker, or connect to a cluster with ray.init() first."
                )
        search = Search(config, train, folder, ray_folder, Path.cwd(), workers, bundle)
        placement = ray_tune.PlacementGroupFactory([{}, *[bundle] * workers])

        def trial(sampled: dict[str, Any]) -> None:
            run_trial(search, sampled)

        results = ray_tune.Tuner(
            ray_tune.with_resources(trial, placement),
            param_space=_seeded(dict(space), config.seed),
            tune_config=ray_tune.TuneConfig(
                metric=metric,
                mode=mode,
                num_samples=trials,
                # The same seed draws the same trials, which is how a resumed search finds their folders.
                search_alg=ray_tune.search.BasicVariantGenerator(random_state=config.seed),
                scheduler=Asha(grace_epochs),
            ),
            run_config=ray_tune.RunConfig(
                name=ray_folder.name,
                storage_path=str(ray_folder.parent),
                failure_config=ray_tune.FailureConfig(max_failures=_RESTARTS),
                checkpoint_config=ray_tune.CheckpointConfig(num_to_keep=1),
            ),
        ).fit()
    if results.num_errors == len(results) > 0:
        cause = getattr(results.errors[0], "cause", results.errors[0])
        raise (InputError if isinstance(cause, InputError) else HvdtrainError)(
            f"Every trial failed. The first: {cause}"
        )
    return results


def _seeded(space: Any, seed: int, path: str = "") -> Any:
    """Returns the search space with each `sample_from` function seeded, which Ray's own seed does not do."""
    from ray.tune.search.sample import Function

    if isinstance(space, dict):
        return {key: _seeded(value, seed, f"{path}/{key}") for key, value in space.items()}
    if type(space) in (list, tuple):
        return type(space)(_seeded(value, seed, f"{path}/{place}") for place, value in enumerate(space))
    if not isinstance(space, Function):
        return space
    draws = 0

    def draw(config: Any) -> Any:
        nonlocal draws
        with seeding.preserved():
            seeding.seed_generators(randomness.derive("sample_from", seed, path, draws))
            value = space.func(config) if space.pass_config else space.func()
        draws += 1  # Ray calls it again if it needed a value that was not drawn yet
        return value

    return Function(draw)


def _texts(entry: Any) -> list[str]:
    """Returns the strings in one entry of a search space, which may be a fixed value, a grid or a choice."""
    return [leaf for leaf in pytree.tree_leaves(getattr(entry, "categories", entry)) if isinstance(leaf, str)]


def _check_arguments(
    config: TrainConfig, space: Mapping[str, Any], train: object, counts: Mapping[str, int], cpus: float | None
) -> None:
    if launcher.is_launched():
        raise InputError("tune() starts the workers itself. Run this script with plain python, without a launcher.")
    wrong = [name for name, count in counts.items() if not isinstance(count, int) or count < 1]
    if wrong:
        raise InputError(f"{wrong[0]} is {counts[wrong[0]]!r}, but should be a whole number, 1 or more.")
    if cpus is not None and cpus <= 0:
        raise InputError(f"cpus_per_worker is {cpus}, but should be above 0.")
    for name in _SET_FOR_EACH_TRIAL:
        if name in space or (name != "output" and getattr(config, name)):
            raise InputError(f"tune() sets {name} for each trial, inside config.output. Leave it out.")
    for name in space:
        if name not in TrainConfig.model_fields and train is None:
            hint = did_you_mean(name, TrainConfig.model_fields) or " Other names go to a train= function."
            raise InputError(f"The search space has {name}, which is no setting.{hint}")
        if any(redacted(text) != text for text in _texts(space[name])):
            raise InputError(
                f"The search space's {name} holds a login, a signature or a token, and Ray stores the space. "
                "Download the file first, or use an address whose credentials are in the environment."
            )
    if train and not config.best_metric:
        raise InputError("With train=, set config.best_metric to the value that compares trials, such as 'loss'.")
    if counts["workers"] > 1 and (problem := import_problem()):
        raise InputError(f"Trials of several workers need Horovod, which {problem}. Run: hvdtrain install-horovod")


@contextlib.contextmanager
def _ray() -> Iterator[tuple[Any, bool]]:
    """Connects to Ray or starts it, and yields the module and whether it was started here just for this search."""
    import ray

    if ray.is_initialized():
        yield ray, False
        return
    address = os.environ.get("RAY_ADDRESS", "local")
    with _ray_on_loopback() if address == "local" else contextlib.nullcontext():
        ray.init(address, **({"include_dashboard": False} if address == "local" else {}))  # type: ignore[arg-type]
        try:
            yield ray, address == "local"
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _ray_on_loopback() -> Iterator[None]:
    """Makes a Ray that is started in the block listen on loopback only, as it does on macOS and Windows.

    `ray.init` would replace an address of 127.0.0.1 with the host's own. Ray reads the variable that prevents this when
    it is imported, which the search space has done already. So the constant that it has read is changed too.
    """
    from ray._private import ray_constants

    name = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    variable, constant = os.environ.get(name), ray_constants.ENABLE_RAY_CLUSTER
    os.environ[name], ray_constants.ENABLE_RAY_CLUSTER = "0", False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = constant
        if variable is None:
            del os.environ[name]
        else:
            os.environ[name] = variable
