"""The prefix tree of some token sequences, laid out in one row. A token that several open with is in it once.

In sorted order, a sequence shares most with the one before it. The rest of its tokens are one span of the row.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import starmap, takewhile
from operator import eq
from typing import NamedTuple

from gspo_trainer.types import ModelInput

# The runs of the row that hold a sequence's tokens, in order. Each run is the start of a span.
Path = tuple[range, ...]


class Span(NamedTuple):
    """A run of the row that attends to itself, causally, and to all of its context."""

    start: int
    length: int
    context: Path = ()

    @property
    def context_length(self) -> int:
        """The position of its first token."""
        return path_length(self.context)

    @property
    def path(self) -> Path:
        """Its context and then its own tokens."""
        return *self.context, range(self.start, self.start + self.length)


class PrefixTree(NamedTuple):
    """The row, and where each sequence lies in it."""

    ids: list[int]
    spans: list[Span]
    paths: list[Path]  # in the order in which the sequences were given


@dataclass
class Subtree:
    """Some of a tree's paths, with their tokens counted once."""

    runs: dict[int, int] = field(default_factory=dict)  # the length of each, by its start
    positions: dict[int, int] = field(default_factory=dict)  # of each run's first token
    size: int = 0

    def shared_with(self, path: Path) -> int:
        """How many of the path's tokens it has."""
        known = bisect_left(path, True, key=lambda run: run.start not in self.runs)
        if not known:
            return 0
        last = path[known - 1]
        return self.positions[last.start] + min(len(last), self.runs[last.start])

    def add(self, path: Path) -> None:
        """Take in the tokens that it lacks."""
        shared, position = self.shared_with(path), path_length(path)
        self.size += position - shared
        for run in reversed(path):
            if position <= shared:
                break
            position -= len(run)
            self.runs[run.start], self.positions[run.start] = len(run), position


def prefix_tree(sequences: Sequence[ModelInput], stems: Sequence[Path] = (), start: int = 0) -> PrefixTree:
    """The sequences' tree. It can grow from another of `start` tokens, in which each has its stem already."""
    stems = stems or [()] * len(sequences)
    stem_ends = [stem[-1].stop if stem else 0 for stem in stems]
    order = sorted(range(len(sequences)), key=lambda index: (stem_ends[index], sequences[index].ids))
    tree = PrefixTree([], [], list(stems))
    for index, before in zip(order, [None, *order], strict=False):
        path = stems[index]
        if before is not None and stems[before] == path:
            path = first_tokens(tree.paths[before], common_prefix(sequences[before], sequences[index]))
        if rest := sequences[index].ids[path_length(path) :]:
            span = Span(start + len(tree.ids), len(rest), path)
            tree.spans.append(span)
            tree.ids.extend(rest)
            path = span.path
        tree.paths[index] = path
    return tree


def common_prefix(one: ModelInput, other: ModelInput) -> int:
    """How many tokens they open with alike."""
    return sum(takewhile(bool, starmap(eq, zip(one.ids, other.ids, strict=False))))


def shared_tokens(one: Path, other: Path) -> int:
    """`common_prefix`, from two paths of one tree."""
    alike = bisect_left(
        range(min(len(one), len(other))), True, key=lambda index: one[index].start != other[index].start
    )
    return min(path_length(one[:alike]), path_length(other[:alike]))


def path_length(path: Sequence[range]) -> int:
    """In tokens."""
    return sum(map(len, path))


def first_tokens(path: Path, count: int) -> Path:
    """The path of its first tokens."""
    kept = []
    for run in path:
        if count <= 0:
            break
        kept.append(run[:count])
        count -= len(run)
    return tuple(kept)
