"""Prints pip constraints that pin each dependency in pyproject.toml to the oldest version that it allows."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def floors() -> list[str]:
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    requirements = map(Requirement, [*project["dependencies"], *extras])
    return sorted({f"{one.name}=={bound.version}" for one in requirements for bound in one.specifier})


if __name__ == "__main__":
    print(*floors(), sep="\n")
