"""Adapts Ray's ASHA scheduler, which stops poor trials early, to a search that can be resumed."""

from typing import Any

from ray.tune.schedulers import ASHAScheduler


class Asha(ASHAScheduler):
    def __init__(self, grace_epochs: int) -> None:
        # Without the last option, a trial that validates rarely is judged again at each rung that it has skipped.
        super().__init__(
            time_attr="epoch", max_t=10**9, grace_period=grace_epochs, reduction_factor=3, stop_last_trials=False
        )

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        """Lets ASHA judge a trial's result, but never stops a trial for an epoch that a resumed search only replays.

        Such an epoch still sets the bar for other trials.
        """
        action = super().on_trial_result(tune_controller, trial, result)
        return self.CONTINUE if result.get("replayed") else action
