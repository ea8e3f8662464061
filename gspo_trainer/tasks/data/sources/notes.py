"""Collects what the readers skip or fill in, so that the user is told."""

from collections import Counter
from collections.abc import Sequence

MAX_NAMES_SHOWN = 10


class Notes:
    """Keeps one sentence for each kind of finding, however many rows it concerns."""

    def __init__(self) -> None:
        self._first_places: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, place: str, finding: str) -> None:
        """Record a finding, such as "skipped a repeated header.", and where it was made."""
        self._first_places.setdefault(finding, place)
        self._counts[finding] += 1

    def sentences(self) -> list[str]:
        """Give each finding with its first place, and the number of other places."""
        sentences = []
        for finding, place in self._first_places.items():
            others = self._counts[finding] - 1
            if others:
                place += f" and {others:,} more"
            sentences.append(f"{place}: {finding}")
        return sentences


def listed(names: Sequence[object]) -> str:
    """Join names for a message, and count those that would make it too long."""
    text = ", ".join(map(str, names[:MAX_NAMES_SHOWN]))
    if len(names) > MAX_NAMES_SHOWN:
        text += f" and {len(names) - MAX_NAMES_SHOWN:,} more"
    return text
