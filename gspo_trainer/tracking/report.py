"""report.html and comparison.html: each is one file that needs no network and runs no script."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from jinja2.runtime import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gspo_trainer.config.yaml_files import from_yaml, to_yaml
from gspo_trainer.errors import Warn
from gspo_trainer.pictures import Picture, pictures_in
from gspo_trainer.storage.atomic import write_atomically
from gspo_trainer.storage.run_folder import METRICS, WARNINGS, RunFolder
from gspo_trainer.tracking.results import before_and_after, evaluations, reward_names, split_names
from gspo_trainer.tracking.text import format_number, inert, parts, shown_prompt, with_error
from gspo_trainer.tracking.verdict import verdict
from gspo_trainer.types import Metrics, SampleRow, Tracker

Rows = Sequence[dict[str, Any]]
Table = Sequence[Sequence[str]]  # the first row has the headings
STYLE: Any = {
    "svg.fonttype": "none",  # the browser sets the text, so a reward's name may be in any script
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
MOST_TASK_CHARTS = 24
SMOOTHED_POINTS = 30  # a longer curve is drawn faintly, behind its means over this many stretches


class Chart(NamedTuple):
    """One finished picture, as an SVG image."""

    title: str
    svg: bytes


@dataclass
class Report(Tracker):
    """Keeps report.html up to date. It reads the files that `JsonlLogs` writes, so it must come after that tracker."""

    folder: RunFolder
    every: int  # steps between refreshes, for a run with nothing held out
    warn: Warn
    _outdated: bool = False
    _group: Sequence[SampleRow] = ()  # the newest that was not flat, or else the first

    def log_samples(self, step: int, rows: Sequence[SampleRow]) -> None:
        shown = next((row["group"] for row in rows if row["advantage"]), None if self._group else 0)
        if shown is not None:
            self._group = [{"step": step, **row} for row in rows if row["group"] == shown]

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        self._outdated = True
        if "eval/reward" in metrics or (self.every and step % self.every == 0):
            self.refresh()

    def refresh(self) -> None:
        """Write the report again if anything has been logged since the last time. A failure is only a warning."""
        if self._outdated:
            self._outdated = False
            try:
                write_atomically(self.folder.report, page(self.folder, self._group))
            except Exception as error:  # a picture is never worth a run
                self.warn(f"Cannot write {self.folder.report}: {error}")


def page(folder: RunFolder, group: Sequence[SampleRow] = ()) -> str:
    """Render the report's HTML from what the run folder holds, and one training group."""
    rows = list(folder.rows(METRICS))
    config = from_yaml(folder.config_file)
    return _template("report.html").render(
        name=folder.path.name,
        config=config,
        settings=to_yaml(config),
        step=rows[-1]["step"],
        duration=timedelta(seconds=round(sum(_seconds(rows, phase) for phase in ("warm_start", "step", "eval")))),
        evaluations=evaluations(folder),
        verdict=verdict(folder),
        warnings=list(folder.rows(WARNINGS)),
        charts=_charts(rows),
        group=group,
        pairs=before_and_after(folder),
        thumbnails=partial(_thumbnails, folder),
    )


def comparison_page(scores: Table, notes: Sequence[str], runs: Mapping[str, RunFolder], settings: Table) -> str:
    """Render the scores of several models, the curves of their runs, and the settings that differ."""
    charts = _comparison_charts({name: list(run.rows(METRICS)) for name, run in runs.items()})
    template = _template("comparison.html")
    return template.render(name="Comparison", scores=scores, notes=notes, charts=charts, settings=settings)


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("gspo_trainer.tracking", "pages"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else inert(str(value)),
    )
    environment.filters |= {"number": format_number, "with_error": with_error, "prompt": shown_prompt, "parts": parts}
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(name)


def _thumbnails(folder: RunFolder, messages: Any) -> list[bytes]:
    """The JPEGs of the pictures in some messages of a logged row."""
    thumbnails = []
    for picture in pictures_in(messages):
        if isinstance(picture, Picture):
            thumbnails.append(picture.thumbnail())
        elif (file := folder.path / "images" / Path(picture).name).is_file():
            thumbnails.append(file.read_bytes())
    return thumbnails


def _charts(rows: Rows) -> list[Chart]:
    """Draw the report's charts from the rows of metrics.jsonl. A chart with no data is left out."""
    names = dict.fromkeys(name for row in rows for name in row)
    # For each chart's title, the metric behind each label of its legend.
    curves = {
        "Training reward": {"total": "reward/mean", **{name: f"rewards/{name}" for name in reward_names(names)}},
        "Held-out reward, with standard errors": {"held-out": "eval/reward"},
        **_curves_of_the_parts(names),
        "Held-out pass rate": {name[5:]: name for name in names if re.fullmatch(r"eval/pass@\d+", name)},
        "Loss of the warm start, per token": {"loss": "warm_start/loss"},
        "KL to the teacher, per token": {"KL": "teacher/kl"},
        "Size of a step, as KL per token": {"KL": "update/kl"},
        "Learning rate": {"rate": "optim/lr"},
        "Gradient norm": {"norm": "optim/grad_norm"},
        "Log of the ratio, root mean square": {"log ratio": "ratio/log_rms"},
        "Responses clipped": {"from below": "clip/low", "from above": "clip/high"},
        "Response length, in tokens": {"mean": "length/mean", "longest": "length/max", "held-out": "eval/length"},
        "Entropy, in nats per token": {"entropy": "policy/entropy"},
        "Flat and truncated": {"flat groups": "reward/flat_share", "truncated responses": "length/truncated_share"},
        "Turns and tool calls per episode": {"turns": "turns/mean", "tool calls": "tools/calls"},
        "KL to the starting policy": {"KL": "policy/kl"},
    }
    drawn = []
    with rc_context(STYLE):
        for title, series in curves.items():
            lines = {label: (rows, name) for label, name in series.items() if _rows_with(rows, name)}
            if lines:
                drawn.append(_line_chart(title, lines))
        drawn.append(_time_chart(rows))
    return drawn


def _comparison_charts(runs: Mapping[str, Rows]) -> list[Chart]:
    """Draw the main curves of several runs together, with a line for each run's rows."""
    names = dict.fromkeys(name for rows in runs.values() for row in rows for name in row)
    metrics = {"Training reward": "reward/mean", "Held-out reward, with standard errors": "eval/reward"}
    metrics |= {f"Reward: {name}": f"rewards/{name}" for name in reward_names(names)}
    metrics |= {f"Held-out: {name}": f"eval/{name}/reward" for name in split_names(names, "eval")[:MOST_TASK_CHARTS]}
    metrics |= {"Response length, in tokens": "length/mean", "Entropy, in nats per token": "policy/entropy"}
    metrics["Tokens clipped"] = "clip/tokens"
    drawn = []
    with rc_context(STYLE):
        for title, name in metrics.items():
            if any(_rows_with(rows, name) for rows in runs.values()):
                drawn.append(_line_chart(title, {label: (rows, name) for label, rows in runs.items()}))
    return drawn


def _curves_of_the_parts(names: Mapping[str, None]) -> dict[str, dict[str, str]]:
    """Each reward and each task has its own axes, so that one that stays flat cannot hide behind one that rises."""
    curves = {}
    for name in reward_names(names) or reward_names(names, "eval/"):
        curves[f"Reward: {name}"] = {"training": f"rewards/{name}", "held-out": f"eval/rewards/{name}"}
    tasks = sorted({*split_names(names, "task"), *split_names(names, "eval")})
    for task in tasks[:MOST_TASK_CHARTS] if len(tasks) > 1 else []:
        series = {"training": f"task/{task}/reward", "held-out": f"eval/{task}/reward"}
        series |= {name: f"task/{task}/rewards/{name}" for name in reward_names(names, f"task/{task}/")}
        curves[f"Task: {task}"] = series
    return curves


def _rows_with(rows: Rows, name: str) -> Rows:
    return [row for row in rows if row.get(name) is not None]


def _seconds(rows: Rows, phase: str) -> float:
    return sum(row.get(f"time/{phase}") or 0 for row in rows)


def _line_chart(title: str, lines: Mapping[str, tuple[Rows, str]]) -> Chart:
    """`lines` has, for each label of the legend, the rows to draw and the metric in them."""
    figure, axes = _blank_figure(left=0.14)
    handles = [_draw_curve(axes, rows, name, color=f"C{index}") for index, (rows, name) in enumerate(lines.values())]
    if len(lines) > 1:
        axes.legend(handles, list(map(inert, lines)), loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    if all(name.startswith("clip/") or name.endswith("_share") for _, name in lines.values()):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set_xlabel("step")
    return _as_svg(title, figure)


def _draw_curve(axes: Axes, rows: Rows, name: str, color: str) -> Any:
    """Draw one metric over the steps, and return its handle for the legend."""
    rows = _rows_with(rows, name)
    steps = np.array([row["step"] for row in rows], dtype=float)
    values = np.array([row[name] for row in rows], dtype=float)
    if name.startswith("eval/"):
        errors = [row.get(f"{name}/stderr") or 0 for row in rows]
        return axes.errorbar(steps, values, errors, color=color, marker="o", markersize=4, capsize=3)
    if len(rows) > 2 * SMOOTHED_POINTS:
        axes.plot(steps, values, color=color, alpha=0.25, linewidth=0.7)
        points = np.stack([steps, values], axis=1)
        means = np.array([stretch.mean(axis=0) for stretch in np.array_split(points, SMOOTHED_POINTS)])
        steps, values = means.T
    return axes.plot(steps, values, color=color, marker=".")[0]


def _time_chart(rows: Rows) -> Chart:
    phases = {"sampling": "sample", "scoring": "score", "updating": "update"}
    seconds = {label: _seconds(rows, phase) for label, phase in phases.items()}
    seconds["other"] = max(0, _seconds(rows, "step") - sum(seconds.values()))
    seconds["evaluating"] = _seconds(rows, "eval")
    if warm_start := _seconds(rows, "warm_start"):
        seconds["warm start"] = warm_start

    figure, axes = _blank_figure(left=0.2)
    whole = sum(seconds.values()) or 1
    bars = axes.barh(list(seconds), list(seconds.values()))
    axes.bar_label(bars, [f"{value / whole:.0%}" for value in seconds.values()], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.grid(False)
    axes.set_xlabel("seconds")
    return _as_svg("Where the time went", figure)


def _blank_figure(left: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.2, 2.6))
    return figure, figure.add_axes((left, 0.17, 0.97 - left, 0.7))


def _as_svg(title: str, figure: Figure) -> Chart:
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return Chart(title, image.getvalue())
