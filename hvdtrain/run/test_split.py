"""Chooses the weights that score a run's test split, and checks a finished run's stored score."""

from hvdtrain import checkpoint
from hvdtrain.checkpoint import StateDict
from hvdtrain.errors import Stopped
from hvdtrain.evaluation.loop import Interrupted
from hvdtrain.models import state_dicts, weights
from hvdtrain.results import ValidationResult
from hvdtrain.run.assembly import Components
from hvdtrain.run.best import BestTracker, is_same_score
from hvdtrain.run.session import Session


def _file_to_test(scores: BestTracker) -> str:
    """Names the best model's checkpoint, or the last one if the run has no validation set."""
    return checkpoint.BEST if scores.best else checkpoint.LAST


def weights_to_test(session: Session, scores: BestTracker) -> StateDict | None:
    """Gives every worker the tensors of that file, or None if it is missing."""

    def read() -> StateDict | None:
        path = session.recorder.local_folder / _file_to_test(scores)
        return weights.read(str(path))[0] if path.exists() else None

    return session.team.lead(read)


def why_not_scored(session: Session, scores: BestTracker) -> str:
    return f"{session.output / _file_to_test(scores)} is missing, so the test split is not scored."


def is_score_stale(session: Session, components: Components, stored: ValidationResult, tensors: StateDict) -> bool:
    """Scores the test split without recording it, since nothing cheaper shows every change to it."""
    assert components.data.test
    try:
        with state_dicts.borrowed(components.model, tensors):
            present = components.validator.validate(components.data.test, session.stop)
    except Interrupted:
        raise Stopped from None
    return not is_same_score(stored, present.result)
