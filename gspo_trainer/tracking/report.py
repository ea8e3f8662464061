"""report.html and comparison.html: each is one file that needs no network and runs no script."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from jinja2.runtime import Markup

from gspo_trainer.config.yaml_files import from_yaml, to_yaml
from gspo_trainer.storage.atomic import write_atomically
from gspo_trainer.storage.run_folder import METRICS, WARNINGS, RunFolder
from gspo_trainer.tracking.charts import charts, comparison_charts
from gspo_trainer.tracking.comparison import Contender, differing_settings, score_table
from gspo_trainer.tracking.results import before_and_after, evaluations
from gspo_trainer.tracking.text import figure, inert, with_error
from gspo_trainer.tracking.transcripts import parts, shown_prompt
from gspo_trainer.tracking.verdict import verdict
from gspo_trainer.types import Metrics, SampleRow, Tracker


@dataclass
class Report(Tracker):
    """Keeps report.html up to date. It reads the files that `JsonlLogs` writes, so it must come after that tracker."""

    folder: RunFolder
    every: int  # steps between refreshes, for a run with nothing held out
    warn: Callable[[str], None]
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
    seconds = 0.0
    for row in rows:
        seconds += row.get("time/step") or 0
        seconds += row.get("time/eval") or 0
    return _template("report.html").render(
        name=folder.path.name,
        config=config,
        settings=to_yaml(config),
        step=rows[-1]["step"],
        duration=timedelta(seconds=round(seconds)),
        evaluations=evaluations(folder),
        verdict=verdict(folder),
        warnings=list(folder.rows(WARNINGS)),
        charts=charts(rows),
        group=group,
        pairs=before_and_after(folder),
    )


def comparison_page(contenders: Sequence[Contender], notes: Sequence[str]) -> str:
    """Render the scores of several models, the curves of their runs, and the settings that differ."""
    settings = differing_settings([each.config for each in contenders])
    return _template("comparison.html").render(
        name="Comparison",
        scores=score_table(contenders),
        notes=notes,
        charts=comparison_charts({each.name: list(each.run.rows(METRICS)) for each in contenders if each.run}),
        settings=[["", *(each.name for each in contenders)], *([key, *values] for key, values in settings.items())],
    )


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("gspo_trainer.tracking", "pages"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else inert(str(value)),
    )
    environment.filters |= {"figure": figure, "with_error": with_error, "prompt": shown_prompt, "parts": parts}
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(name)
