"""Runs --folds: one ordinary run for each fold, and then one score of all images together."""

import contextlib
import copy
import dataclasses
import hashlib
import itertools
import json
import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import nn

from hvdtrain.cluster.stopping import StopRequests
from hvdtrain.config.schema import TrainConfig, about, flag
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.split import Batch
from hvdtrain.errors import InputError, Stopped
from hvdtrain.evaluation.loop import Interrupted
from hvdtrain.evaluation.validator import Scores, result_of
from hvdtrain.inference import evaluate
from hvdtrain.reporting.console import scores, uncertainty
from hvdtrain.reporting.records import Records
from hvdtrain.results import FitResult
from hvdtrain.run import defaults
from hvdtrain.run.assembly import Components
from hvdtrain.run.bucket_folder import run_folder
from hvdtrain.run.elastic import LastCommit
from hvdtrain.run.run_files import OUT_OF_FOLD
from hvdtrain.run.startup import Worker
from hvdtrain.step.overrides import Overrides
from hvdtrain.system.address import Address, is_address
from hvdtrain.system.csv_files import write_csv
from hvdtrain.system.notices import Notices
from hvdtrain.system.terminal import say
from hvdtrain.system.text import quoted

_OF_EACH_FOLD = ("fold", "mean", "std")  # the last two may be measured on its own training images

Fit = Callable[[TrainConfig, Worker], tuple[FitResult, Components]]


def require_foldable(config: TrainConfig, overrides: Overrides, callbacks: Sequence[object]) -> None:
    """Refuses whatever would carry what one fold has learnt into the next."""
    if overrides.has_own_data:
        raise InputError("folds splits the config's data, and not your own data set. Split that yourself.")
    if config.checkpoint_format:
        raise InputError("With --folds, --checkpoint-format would give all folds the same files. Leave it out.")
    has_state = callbacks or any(isinstance(x, nn.Module) for x in (overrides.model, overrides.loss, overrides.step))
    if has_state and config.fold is None:
        raise InputError(
            "Your model, loss module or callbacks would carry what they have learnt from one fold into the next. "
            "Name the model as arch='module:function'; or build them anew for each of fold=0, fold=1 and so on."
        )


def fit(config: TrainConfig, overrides: Overrides, worker: Worker, fit_one: Fit) -> FitResult:
    """Trains or resumes each fold in a folder of its own. All workers must call it together."""
    assert config.folds
    team = worker.team
    top = team.lead(
        lambda: str(config.output or defaults.output(config, overrides, worker.storage, team.cluster.group))
    )
    top = team.lead(lambda: _above_folds(top, config.fold))

    def of_fold(fold: int) -> TrainConfig:
        log_dir = config.log_dir and posixpath.join(config.log_dir, f"fold-{fold}")
        return config.replace(fold=fold, output=posixpath.join(top, f"fold-{fold}"), log_dir=log_dir)

    if config.fold is not None:
        return fit_one(of_fold(config.fold), worker)[0]
    team.lead(lambda: _require_room(top, config))
    pool, results = _Pool(), []
    for fold in range(config.folds):
        if team.is_leader:
            say(f"Fold {fold} of 0 to {config.folds - 1}")
        # An elastic job that regroups begins at the first fold again, so each goes back to its own checkpoint.
        result, components = fit_one(of_fold(fold), dataclasses.replace(worker, last_commit=LastCommit()))
        pool.add(fold, components, worker.stop)
        results.append(result)
        if fold < config.folds - 1:
            del components  # frees the model before the next is built
    pooled, rows = pool.finish(components, results)
    output = Address(top) if is_address(top) else Path(top)
    team.lead(lambda: _record(output, config, components, pooled, rows, results[-1]))
    last = dataclasses.replace(results[-1], best=None, test=None, model_digest=pooled.model_digest)
    return dataclasses.replace(last, output=cast(Path, output), validation=pooled.result)


def _above_folds(output: str, fold: int | None) -> str:
    """Returns the folder that holds the folds' own, given that or one of theirs, as a stopped fold names it."""
    found = re.fullmatch(r"(.*/)?fold-(\d+)/*", output)
    if not found:
        return output
    if int(found[2]) != fold:
        with contextlib.closing(run_folder(output)) as folder:
            saved = folder.latest(Notices())
        if not (saved and saved["settings"].get("folds")):
            return output
    return (found[1] or ".").rstrip("/")


def _require_room(top: str, config: TrainConfig) -> None:
    with contextlib.closing(run_folder(top)) as folder:
        if folder.latest(Notices()):
            raise InputError(f"{top} holds a run without folds. Choose another --output for --folds {config.folds}.")


class _Pool:
    """Collects the answers of each fold's last weights. The best ones were picked by these images, so would flatter."""

    def __init__(self) -> None:
        self._scorer: Any = None
        self._rows: list[dict[str, Any]] = []  # of this worker, for the table
        self._source_rows: list[np.ndarray] = []
        self._groups: list[np.ndarray] = []
        self._images = 0
        self._first: TrainConfig | None = None

    def _require_like_the_first(self, fold: int, config: TrainConfig) -> None:
        first = self._first = self._first or config
        own = {*_OF_EACH_FOLD, *(["lr"] if first.lr_searched and config.lr_searched else [])}
        for name, value in config:
            shapes_the_model = about(name).resume == "fixed" or name in ("epochs", "weights", "class_weights")
            if shapes_the_model and name not in own and value != getattr(first, name):
                raise InputError(
                    f"Folds 0 and {fold} were trained with different {flag(name)}, so their scores cannot be pooled. "
                    "Delete the folder of one, and run the command again."
                )

    def add(self, fold: int, components: Components, stop: StopRequests) -> None:
        split, task, loop = components.data.val, components.task, components.evaluation
        assert isinstance(split, ImageSplit) and split.rows is not None
        self._require_like_the_first(fold, components.config)
        classes, form, codes, first = components.data.classes, task.form, split.targets(), self._images
        self._scorer = self._scorer or form.scorer(classes)

        def score(batch: Batch, _number: int) -> None:
            if not batch.size:
                return
            assert batch.rows is not None
            found = task.scores(task.in_own_units(task.loss(components.model, batch, training=False)[1]))
            if found is None:
                raise InputError("folds needs the model's outputs. Let your step return (loss, outputs).")
            self._scorer.add((first + batch.rows).tolist(), found, batch.targets)
            for row, answer in zip(batch.rows.tolist(), form.answers(found, len(classes), 1), strict=True):
                label = "|".join(form.spelt(split.encoding.values_of(int(codes[row])), classes))
                cells = {"row": split.row(row), "file": split.unique_name(row), "fold": fold, "label": label}
                self._rows.append(cells | form.answer_columns(answer, classes, 1))

        with evaluate.loading(components, split, Notices()):
            try:
                loop.run(loop.my_share(split), score, stop)
            except Interrupted:
                raise Stopped from None
        groups = components.data.val_groups
        self._groups.append(
            first + (np.arange(len(split)) if groups is None else np.unique(groups, return_inverse=True)[1])
        )
        self._source_rows.append(split.rows)
        self._images += len(split)

    def finish(self, components: Components, results: list[FitResult]) -> tuple[Scores, list[dict[str, Any]]]:
        """Returns the pooled scores, and on rank 0 the rows of the table in the data's order."""
        team, last = components.team, components.data.val
        assert isinstance(last, ImageSplit)
        split = copy.copy(last)
        split.rows = np.concatenate(self._source_rows)
        images = len(last) + len(components.data.train or ())
        if not len(np.unique(split.rows)) == len(split.rows) == images:
            team.fail_together(
                "The folds do not hold each image once, since some were cut with other settings, such as "
                "--near-duplicates. Use the same settings for all, in a new --output."
            )
        groups, of_folds = np.concatenate(self._groups), [result.validation for result in results if result.validation]
        findings = self._scorer.finish(team).with_groups(groups if len(np.unique(groups)) < len(groups) else None)
        total = sum(one.total for one in of_folds)
        result = result_of(
            findings,
            total=total,
            loss=sum(one.loss * one.total for one in of_folds) / total,
            skipped=sum(one.skipped for one in of_folds),
            flip_tta=components.task.flip_tta,
        )
        texts = [team.cluster.broadcast(json.dumps(self._rows), root) for root in range(team.cluster.size)]
        rows = sorted(itertools.chain(*map(json.loads, texts)), key=lambda row: row["row"]) if team.is_leader else []
        digest = hashlib.sha256("".join(one.model_digest for one in results).encode()).hexdigest()[:16]
        return Scores(result, findings, digest, split), rows


def _record(
    output: Path | Address,
    config: TrainConfig,
    components: Components,
    pooled: Scores,
    rows: list[dict[str, Any]],
    last: FitResult,
) -> None:
    with contextlib.closing(run_folder(output)) as folder:
        folder.begin_scoring(config)
        folder.describe(components.config.replace(fold=None))
        with folder.writing():
            event = pooled.event(last.step, max(0, last.epoch - 1), components.data.classes, command="eval")
            Records(folder.path).validated(event)
            titles = [title for title in rows[0] if title != "row"]
            cells = (["|".join(x) if isinstance(x, list) else x for x in map(row.get, titles)] for row in rows)
            write_csv(folder.path / OUT_OF_FOLD, itertools.chain([titles], cells))
    lines = [f"All {config.folds} folds, by their last weights: {quoted(output / OUT_OF_FOLD)}"]
    say("\n".join([*lines, scores(pooled.result, components.data.classes), *uncertainty(pooled.result)]))
