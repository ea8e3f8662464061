"""report.html: one file that needs no network and runs no script."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from gspo_trainer.config.yaml_files import from_yaml, to_yaml
from gspo_trainer.storage.atomic import write_atomically
from gspo_trainer.storage.run_folder import METRICS, RunFolder
from gspo_trainer.tracking.charts import charts
from gspo_trainer.tracking.results import before_and_after, evaluations
from gspo_trainer.tracking.text import figure, inert, with_error
from gspo_trainer.types import Metrics, Tracker, prompt_text


@dataclass
class Report(Tracker):
    """Follows `JsonlLogs`, whose files it reads."""

    folder: RunFolder
    every: int  # steps, for a run with nothing held out
    warn: Callable[[str], None]
    _outdated: bool = False

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        self._outdated = True
        if "eval/reward" in metrics or (self.every and step % self.every == 0):
            self.refresh()

    def refresh(self) -> None:
        if self._outdated:
            self._outdated = False
            try:
                write_atomically(self.folder.report, page(self.folder))
            except Exception as error:  # a picture is never worth a run
                self.warn(f"Cannot write {self.folder.report}: {error}")


def page(folder: RunFolder) -> str:
    rows, config = list(folder.rows(METRICS)), from_yaml(folder.config_file)
    seconds = sum(row.get(name) or 0 for row in rows for name in ("time/step", "time/eval"))
    return _template().render(
        name=folder.path.name,
        config=config,
        settings=to_yaml(config),
        step=rows[-1]["step"],
        duration=timedelta(seconds=round(seconds)),
        evaluations=evaluations(folder),
        charts=charts(rows),
        pairs=before_and_after(folder),
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("gspo_trainer.tracking", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: inert(str(value)),
    )
    environment.filters |= {"figure": figure, "with_error": with_error, "prompt_text": prompt_text}
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("report.html")
