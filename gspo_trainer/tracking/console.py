"""What a run prints: one plain line per step and, in a terminal, a live view below those lines."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from statistics import fmean

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn
from rich.text import Text

from gspo_trainer.tracking.results import reward_names, split_names
from gspo_trainer.tracking.text import discard_output, format_number, inert, one_line, shown_response, with_error
from gspo_trainer.types import Metrics, SampleRow, Tracker

BARS = "▁▂▃▄▅▆▇█"
SPARKLINE_WIDTH = 40
MOST_PARTS = 8  # rewards or tasks that the terminal shows one by one; the logs have them all
PACE_STEPS = 20  # the time left is estimated from this many recent steps


class Display(Tracker):
    """Shows the user how a run is going: messages, a line per step, and progress bars in a terminal."""

    def __init__(self, steps: int, quiet: bool = False, stderr: bool = False) -> None:
        self.console = _LastingConsole(quiet=quiet, stderr=stderr, markup=False, highlight=False, emoji=False)
        self.phase = "starting"
        self._changing_phase = threading.Lock()
        self.steps = steps
        self._bars = Progress(SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), TaskProgressColumn())
        self._overall = self._bars.add_task("", visible=False)
        self._phase_bar = self._bars.add_task(self.phase, total=None)
        self._curves: dict[str, list[float]] = defaultdict(list)
        self._seconds: list[float] = []
        self._extremes: list[tuple[str, SampleRow]] = []
        self._early_warnings: list[str] = []
        self._store_warning: Callable[[str], None] = self._early_warnings.append

    def say(self, text: str, style: str | None = None) -> None:
        """Print a message, with any control characters escaped."""
        self.console.print(inert(text), style=style, soft_wrap=True)

    def warn(self, text: str) -> None:
        """Print a warning."""
        self.say(f"Warning: {text}", "yellow")
        self._store_warning(text)

    def store_warnings_with(self, store: Callable[[str], None]) -> None:
        """Hand over the warnings of start-up, which came before there was a run folder, and every later one."""
        self._store_warning = store
        for text in self._early_warnings:
            store(text)

    def live(self) -> AbstractContextManager[object]:
        """Show the live view while a `with` block runs, if the output is a terminal."""
        if self.console.is_interactive and not self.console.quiet:
            return Live(console=self.console, get_renderable=self._view, transient=True, refresh_per_second=4)
        return nullcontext()

    def start_phase(self, name: str, total: int) -> Callable[[int], None]:
        """Start the progress bar of a phase, and return the function that advances it. A `total` of 0 means unknown."""
        with self._changing_phase:  # with a lag, two threads have phases, and the newer one shows
            self.phase = name
            self._bars.remove_task(self._phase_bar)
            self._phase_bar = self._bars.add_task(name, total=total or None)
            return partial(self._advance, self._phase_bar)

    def _advance(self, bar: TaskID, count: int) -> None:
        with self._changing_phase:
            if bar == self._phase_bar:
                self._bars.advance(bar, count)

    def log_samples(self, step: int, rows: Sequence[SampleRow]) -> None:
        scored = sorted((row for row in rows if row["reward"] is not None), key=lambda row: row["reward"])
        self._extremes = [("best", scored[-1]), ("worst", scored[0])] if scored else []

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        self.say(_step_line(step, self.steps, metrics))
        for label, value in ({"reward": metrics.get("reward/mean")} | _parts(metrics, "task")).items():
            if value is not None:
                self._curves[label].append(value)
        seconds = metrics.get("time/step")
        if seconds:
            self._seconds.append(seconds)
            seconds_per_step = fmean(self._seconds[-PACE_STEPS:])
            left = timedelta(seconds=round(seconds_per_step * (self.steps - step)))
            description = f"step {step}/{self.steps}, {left} left"
            self._bars.update(self._overall, description=description, completed=step, total=self.steps, visible=True)

    def _view(self) -> RenderableType:
        lines = [Text("")]
        curves = dict(self._curves)  # this runs on the live view's thread
        width = max(map(len, curves), default=0)
        for label, values in curves.items():
            if values:
                lines.append(
                    Text(f"{inert(label):{width}} {values[0]:6.3f} {_sparkline(values)} {values[-1]:.3f}", "cyan")
                )
        for label, row in self._extremes:
            start = f"{label:5} {row['reward']:6.3f}  "
            room = max(20, self.console.width - len(start))
            lines.append(Text(start + one_line(shown_response(row), room), "dim"))
        return Group(*lines, self._bars)


class _LastingConsole(Console):
    def _write_buffer(self) -> None:
        """Fall silent and go on: Ctrl-C also ends a `tee`, a terminal can close, and the run has yet to save."""
        try:
            super()._write_buffer()
        except OSError:
            discard_output(self.file)
            self._buffer.clear()


def _sparkline(values: Sequence[float]) -> str:
    """In a long series, each bar is the mean of several values."""
    per_bar = math.ceil(len(values) / SPARKLINE_WIDTH)
    means = [fmean(values[start : start + per_bar]) for start in range(0, len(values), per_bar)]
    lowest = min(means)
    span = (max(means) - lowest) or 1
    return "".join(BARS[round((value - lowest) / span * (len(BARS) - 1))] for value in means)


def _step_line(step: int, steps: int, metrics: Metrics) -> str:
    """Write the line that is printed for a step: its main metrics, and its held-out reward if it has one."""
    digits = len(str(steps))
    parts = [f"step {step:>{digits}}/{steps}"]
    if "time/warm_start" in metrics:
        parts += [
            f"warm start  loss {format_number(metrics['warm_start/loss'])}",
            f"lr {format_number(metrics['warm_start/lr'], '.1e')}",
            f"{format_number(metrics['time/warm_start'], '.1f')} s",
        ]
    if "time/step" in metrics:
        clipped = (metrics["clip/low"] or 0) + (metrics["clip/high"] or 0)
        if any(name.startswith("rewards/") for name in metrics):
            parts.append(f"reward {format_number(metrics['reward/mean'])}{_in_brackets(_parts(metrics, 'task'))}")
            parts.append(f"flat {format_number(metrics['reward/flat_share'], '4.0%')}")
        if "teacher/kl" in metrics:
            parts.append(f"teacher KL {format_number(metrics['teacher/kl'])}")
        parts += [
            f"length {format_number(metrics['length/mean'], '.0f')}",
            f"entropy {format_number(metrics['policy/entropy'], '.2f')}",
            f"clipped {clipped:3.0%}",
            f"lr {format_number(metrics.get('optim/lr'), '.1e')}",
            f"step KL {format_number(metrics.get('update/kl'), '.2g')}",
        ]
        if "turns/mean" in metrics:
            parts.append(f"turns {format_number(metrics['turns/mean'], '.1f')}")
        if metrics.get("tools/error_share"):
            parts.append(f"tool errors {format_number(metrics['tools/error_share'], '.0%')}")
        if metrics["reward/unscored_share"]:
            parts.append(f"unscored {format_number(metrics['reward/unscored_share'], '.0%')}")
        if "policy/kl" in metrics:
            parts.append(f"KL {format_number(metrics['policy/kl'])}")
        parts.append(f"{format_number(metrics['time/step'], '.1f')} s")
    if "eval/reward" in metrics:
        parts.append(f"held-out {with_error(metrics, 'eval/reward')}{_in_brackets(_parts(metrics, 'eval'))}")
        if metrics["eval/unscored_share"]:
            parts.append(f"({format_number(metrics['eval/unscored_share'], '.0%')} unscored)")
    return "  ".join(parts)


def _parts(metrics: Metrics, section: str) -> Metrics:
    """Each reward and each task by its label, where there are several. `section` is `task` or `eval`."""
    prefix = "eval/" if section == "eval" else ""
    parts = {name: metrics[f"{prefix}rewards/{name}"] for name in reward_names(metrics, prefix)[:MOST_PARTS]}
    tasks = split_names(metrics, section)
    for name in tasks[:MOST_PARTS] if len(tasks) > 1 else []:
        parts[f"task {name}"] = metrics[f"{section}/{name}/reward"]
    return parts


def _in_brackets(parts: Metrics) -> str:
    listed = ", ".join(f"{label} {format_number(value)}" for label, value in parts.items())
    return f" ({listed})" if parts else ""
