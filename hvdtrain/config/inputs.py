"""Lists the files and folders that a command's settings tell it to read."""

from hvdtrain.config.schema import TrainConfig, about


def input_paths(config: TrainConfig) -> list[str]:
    return [path for name, path in config if about(name).is_input and path]
