"""Writes docs/settings.md from the declarations: `python -m hvdtrain.config.reference > docs/settings.md`."""

import typing

from hvdtrain.config.resolve import show
from hvdtrain.config.schema import TrainConfig, about, flag

_OPENING = """# Settings

Each flag is also a key in a `--config` file and an argument of `TrainConfig`, there with underscores. A switch has a
`--no-` form. Where the default is empty, the text says in brackets what is worked out. The last column says whether a
setting may change on a [resume](fault-tolerance.md): *no*; *yes*, and it is kept for the next resume; or it counts for
that *launch* alone. The flags of [`--dry-run`](forecast.md) and of the other commands are on their own pages.

`make docs` writes this page from [`schema.py`](../hvdtrain/config/schema.py).
"""
_ON_RESUME = {"fixed": "no", "kept": "yes", "free": "launch"}


def _row(name: str) -> str:
    field, facts = TrainConfig.model_fields[name], about(name)
    kinds = (field.annotation, *typing.get_args(field.annotation))
    choices = next((typing.get_args(kind) for kind in kinds if typing.get_origin(kind) is typing.Literal), ())
    value = "" if bool in kinds else f" {'|'.join(choices) or facts.metavar}"
    spelling = name if facts.group == "python" else ", ".join([flag(name), *facts.aliases])
    if field.default in (None, ()):
        default = ""
    elif bool in kinds:
        default = "on" if field.default else "off"
    else:
        default = show(field.default)
    cells = [f"`{spelling}{value}`", facts.help.replace("<", "&lt;"), default, _ON_RESUME[facts.resume]]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page() -> str:
    groups: dict[str, list[str]] = {}
    for name in TrainConfig.model_fields:
        groups.setdefault(about(name).group, []).append(_row(name))
    groups["only in Python"] = groups.pop("python")
    head = "| Setting | Meaning | Default | May change |\n|---|---|---|---|\n"
    return _OPENING + "".join(
        f"\n## {title[0].upper()}{title[1:]}\n\n{head}" + "\n".join(rows) + "\n" for title, rows in groups.items()
    )


if __name__ == "__main__":
    print(page(), end="")
