"""`data.path=file.py:function`: rows that are made for each step, from the run's progress."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gspo_trainer.data.columns import Row
from gspo_trainer.data.identity import is_marked
from gspo_trainer.data.prompts import Note, Prompts
from gspo_trainer.data.scan import scan_table
from gspo_trainer.data.sources.tables import RowsTable
from gspo_trainer.errors import EpisodeFailed, UserError, suggestion
from gspo_trainer.types import Prompt
from gspo_trainer.user_code import Binder, find_callable, users_traceback

FIELDS = "count", "seed", "step", "rewards"
SAMPLE_ROWS, HELD_OUT_ROWS = 64, 200  # that start-up checks; and held out, unless `data.holdout` is a number
MOST_CALLS = 20  # for one batch, while rows have to be replaced
Rewards = tuple[float | None, ...]  # each earlier step's mean


class Generator:
    """The user's function. Every rank calls it with the same arguments."""

    def __init__(self, name: str, args: Row) -> None:
        self._function = find_callable(name, "generator")
        self._binder = Binder(self._function)
        self._args = args
        self._title = f"the generator '{name.rpartition(':')[2]}'"
        for unknown in args.keys() - self._binder.bind(args).keys():
            hint = suggestion(unknown, self._binder.parameters)
            raise UserError(f"data.args: {self._title} takes no argument '{unknown}'.{hint}")
        for missing in self._binder.missing([*FIELDS, *args]):
            raise UserError(f"{self._title} asks for '{missing}'. It can ask for {', '.join(FIELDS)}, or data.args.")

    def table(self, count: int, seeds: Sequence[int], step: int, rewards: Rewards = ()) -> RowsTable:
        """One call, with the global generators seeded too."""
        seed = int(np.random.SeedSequence([*seeds, step]).generate_state(1)[0]) >> 1
        offered = dict(zip(FIELDS, (count, seed, step, list(rewards)), strict=True))
        states = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        try:
            rows = list(self._function(**self._binder.bind(offered) | self._args))
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"At step {step}, {self._title} raised:\n{users_traceback(error)}") from None
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        if len(rows) != count or not all(isinstance(row, dict) for row in rows):
            raise UserError(f"{self._title} must return {count} rows, each a dict, not {len(rows)}: {rows!r:.200}")
        return RowsTable(name=f"{self._title} at step {step}", rows=rows)

    def sample(self) -> RowsTable:
        """Rows of the first step, for start-up to check."""
        return self.table(SAMPLE_ROWS, [0], step=1)

    def held_out(self, holdout: float) -> RowsTable:
        """The same in every run, so that runs can be compared."""
        return self.table(int(holdout) if holdout >= 1 else HELD_OUT_ROWS, [0], step=0)


@dataclass
class Generated:
    """Makes a task's prompts for a step. A row that is held out, too long or unscorable is replaced."""

    generator: Generator
    sample: Prompts  # as start-up has read it
    held_out_marks: np.ndarray
    note: Note
    _newest: tuple[object, list[Prompt]] = (None, [])
    _reasons: set[str] = field(default_factory=set)

    def prompt(self, seed: int, step: int, attempt: int, rewards: Rewards, count: int, index: int) -> Prompt:
        """One of a request's `count` prompts."""
        key = seed, step, attempt, rewards, count
        if self._newest[0] != key:
            try:
                self._newest = key, self._batch(*key)
            except UserError as error:
                raise EpisodeFailed(str(error)) from None
        return self._newest[1][index]

    def _batch(self, seed: int, step: int, attempt: int, rewards: Rewards, count: int) -> list[Prompt]:
        like = self.sample.scan
        prompts: list[Prompt] = []
        for call in range(MOST_CALLS):
            table = self.generator.table(count, [1 + seed, attempt, call], step, rewards)
            scan = scan_table(table, like.reader, like.token_limit, like.check_row, ())
            unusable = {"is too long": [*scan.too_large, *scan.too_long], "no reward can score": [*scan.unscorable]}
            for reason, rows in unusable.items():
                if rows and reason not in self._reasons:
                    self._reasons.add(reason)
                    self.note(f"Every generated row that {reason} is replaced (first: {table.place(rows[0])}).")
            kept = ~is_marked(scan.keys, self.held_out_marks)
            kept[[row for rows in unusable.values() for row in rows]] = False
            usable = Prompts(scan, np.flatnonzero(kept)[: count - len(prompts)], task=self.sample.task)
            prompts += [replace(usable[index], row_index=None) for index in range(len(usable))]
            if len(prompts) == count:
                return prompts
        raise UserError(f"Nearly all rows of {table.name} are held out, too long or unscorable. Lower data.holdout.")
