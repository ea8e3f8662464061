"""Tells a last assistant turn that starts the response from one that gives the answer away."""

import re
from typing import Any

from gspo_trainer.tasks.data.columns import BadRow
from gspo_trainer.tasks.data.remarks import OnRemark, Remark

CONTINUED = Remark(note="The last message is the assistant's in <rows>, so the model continues it.")
FINAL_ANSWER = re.compile(r"\\boxed\{[^}]+\}|#### *-?\d|</answer>")


def gives_the_answer_away(text: str, answer: Any) -> bool:
    """Whether the last turn of a row that has an answer is its reference, and no opening to continue."""
    return _holds(text, answer) or FINAL_ANSWER.search(text) is not None


class LastTurnCheck:
    """Looks at the last assistant turn of each row that the model is to continue."""

    def __init__(self, remark: OnRemark, is_chosen: bool) -> None:
        self._remark = remark
        self._is_chosen = is_chosen  # the user has said what to do
        self._first_without_answer: str | None = None

    def add(self, text: str, answer: Any) -> None:
        """Remark on one row's turn, given the row's answer or None. Raises `BadRow` if it may be the answer."""
        self._remark(CONTINUED)
        if not self._is_chosen and answer is None and (FINAL_ANSWER.search(text) or self._is_particular(text)):
            raise BadRow(
                "the last message is the assistant's, and looks like a finished answer. Set data.last_turn=answer to "
                "make it the row's answer, or data.last_turn=continue for the model to go on from it."
            )

    def _is_particular(self, text: str) -> bool:
        """Tell whether a turn belongs to its own row. An opening such as "Let me think" is the same in all."""
        if self._first_without_answer is None:
            self._first_without_answer = text
        return text != self._first_without_answer or text.strip().isdigit()


def _holds(text: str, answer: Any) -> bool:
    """Tell whether the answer, or any of a list of answers, stands in the text as a word or a number of its own."""
    if isinstance(answer, list):
        return any(_holds(text, item) for item in answer)
    if answer is None:
        return False
    wanted = str(answer).strip().casefold()
    text = text.casefold()
    start = text.find(wanted) if wanted else -1
    while start >= 0:
        end = start + len(wanted)
        if not _joins(text[start - 1 : start]) and not _joins(text[end : end + 1]):
            return True
        start = text.find(wanted, end)
    return False


def _joins(neighbour: str) -> bool:
    # Only ASCII, because Chinese and Japanese put no space around a word.
    return neighbour.isascii() and neighbour.isalnum()
