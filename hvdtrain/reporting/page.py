"""`hvdtrain report`: one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from hvdtrain.reporting import charts, classes, history
from hvdtrain.reporting.history import History
from hvdtrain.system import files
from hvdtrain.system.terminal import duration

_MOST_ROWS = 10
_SHARES = ("data_wait", "compute", "communication_wait")


def write(folders: Sequence[Path], output: Path) -> None:
    runs = [history.read(folder) for folder in folders]
    files.require_writable(output)
    names = dict.fromkeys(name for run in runs for name in run.settings if name != "format_version")
    settings = {name: [run.settings.get(name, "") for run in runs] for name in names}
    differing = {name: values for name, values in settings.items() if any(value != values[0] for value in values)}
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        runs=[_facts(run) | {"colour": charts.colour(number)} for number, run in enumerate(runs)],
        charts=list(charts.charts(runs)),
        settings=settings,
        differing=differing,
    )
    with files.writing(output):
        files.write_text(output, page)


def _facts(run: History) -> dict[str, Any]:
    steps = [record for record in run.of("step") if record.get("images_per_s")]
    steady = steps[1:] or steps  # the first record includes start-up
    seconds = [record["images"] / record["images_per_s"] for record in steady]
    scored = [record for record in (*run.of("validation"), *run.of("validation_ema")) if record.get("loss") is not None]

    def share(name: str) -> float:
        return (
            100 * sum(record.get(name, 0) * time for record, time in zip(steady, seconds, strict=True)) / sum(seconds)
        )

    return {
        "name": run.name,
        "arch": run.settings.get("arch", ""),
        "state": run.state,
        "last": steps[-1] if steps else None,
        "acc1": max((record["acc1"] for record in scored if record["correct_top5"]), default=None),
        "loss": min((record["loss"] for record in scored), default=None),
        "test": next((record for record in run.of("test")[::-1] if record["loss"] is not None), None),
        "time": duration(sum(record["images"] / record["images_per_s"] for record in steps)),
        "speed": sum(record["images"] for record in steady) / sum(seconds) if steps else None,
        "shares": list(map(share, _SHARES)) if steps else None,
        "changes": run.changes(),
        "confusion_step": run.confusion_step,
        "worst": classes.worst(run.confusion, run.classes, _MOST_ROWS),
        "confused": classes.most_confused(run.confusion, run.classes, _MOST_ROWS),
    }
