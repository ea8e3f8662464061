"""What `gspo-score` prints: how the scores are spread, and the best and the worst responses."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean, median, pstdev

import numpy as np

from gspo_trainer.rollout.unscored import UnscoredCount
from gspo_trainer.tracking.text import counted, figure, one_line
from gspo_trainer.types import ScoredGroup, mean

EXAMPLES = 3
BARS = 10
BAR_WIDTH = 30


def spread_lines(by_index: dict[int, ScoredGroup]) -> Iterator[str]:
    """The summary of groups that hold one response each, given by the index of their row."""
    groups = list(by_index.values())
    totals = {index + 1: group.scores[0].total for index, group in by_index.items()}
    scored = {row: total for row, total in totals.items() if total is not None}
    yield f"Scored {len(scored):,} of {counted(len(groups), 'response')}"
    if len(scored) < len(groups):
        rows = [str(row) for row in totals if row not in scored]
        yield f"Unscored, first in rows {', '.join(rows[:EXAMPLES])}:{UnscoredCount.of(groups).commonest_causes()}"
    if not scored:
        return

    values = list(scored.values())
    yield (
        f"Reward: mean {fmean(values):.3f}, standard deviation {pstdev(values):.3f}, "
        f"min {min(values):.3g}, median {median(values):.3g}, max {max(values):.3g}"
    )
    yield from _part_lines(groups)
    yield ""
    yield from _histogram(values)
    ranked = sorted(scored, key=scored.__getitem__)
    worst = ranked[: min(EXAMPLES, len(ranked) // 2)]
    best = ranked[len(worst) :][-EXAMPLES:]
    for title, rows_shown in (("Best", best[::-1]), ("Worst", worst)):
        if rows_shown:
            yield f"\n{title}:"
        for row in rows_shown:
            yield from _example(row, by_index[row - 1])


def _part_lines(groups: list[ScoredGroup]) -> Iterator[str]:
    figures = [group.scores[0].parts | group.scores[0].extras for group in groups]
    names = dict.fromkeys(name for each in figures for name in each)
    if len(names) > 1:
        for name in names:
            yield f"  {name}: mean {figure(mean(each.get(name) for each in figures))}"


def _histogram(values: list[float]) -> Iterator[str]:
    """A bar for each value if there are few, and otherwise for each tenth of their range."""
    counts = Counter(f"{value:.6g}" for value in sorted(values))
    bars = list(counts.items())
    if len(bars) > BARS:
        heights, edges = np.histogram(values, BARS)
        bars = [(f"{edges[index]:.3g} to {edges[index + 1]:.3g}", int(heights[index])) for index in range(BARS)]
    width = max(len(label) for label, _ in bars)
    for label, count in bars:
        bar = "#" * round(BAR_WIDTH * count / len(values))
        yield f"  {label:>{width}}  {count:>7,}  {bar}"


def _example(row: int, group: ScoredGroup) -> Iterator[str]:
    line = f"  row {row}, reward {figure(group.scores[0].total, '.3g')}"
    for name, outcome in group.scores[0].outcomes.items():
        line += f", {name}: {one_line(outcome, 60)}"
    if "answer" in group.prompt.row:
        line += f", answer {one_line(str(group.prompt.row['answer']), 60)}"
    yield line
    yield f"  | {one_line(group.episodes[0].completion, 200)}"
