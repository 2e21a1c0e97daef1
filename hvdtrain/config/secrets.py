"""Keeps secrets out of the settings, which config.yaml, checkpoints, exports, reports and dashboards all store."""

from hvdtrain.config.schema import TrainConfig, about, flag, given
from hvdtrain.errors import InputError
from hvdtrain.redaction.text import redacted_value, remember_environment


def require_no_secrets(config: TrainConfig) -> None:
    """Refuses a config in which a setting holds a password or a token.

    Paths are exempt: theirs were already taken out.
    """
    remember_environment()
    for name, value in given(config).items():
        is_path = about(name).per_host
        if not is_path and redacted_value(value) != value:
            raise InputError(
                f"{flag(name)} holds a login, a signature or a token, which would be stored with the run. Leave it "
                "out, and have the code that needs it read it from the environment."
            )
