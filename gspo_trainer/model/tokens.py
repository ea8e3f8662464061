"""Which tokens end a response, and which are left out when it is shown as text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

REPLY = "qzq"  # no chat template contains this by itself
PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True, eq=False)
class ResponseTokens:
    """What a run makes of the tokens that the model samples."""

    tokenizer: Any
    stop_ids: frozenset[int]
    hides_special: bool = False  # every special token, as runs of format 1 do
    stop_strings: Sequence[str] = ()
    longest_turn: int | None = None  # an agent's `max_tokens`
    # By token, whether it can complete a stop string.
    _may_end: dict[int, bool] = field(default_factory=dict, init=False)

    def text(self, ids: Sequence[int]) -> str:
        """The text that rewards and people see. It ends with its first stop string, even in the middle of a token."""
        text = self._decoded(ids)
        ends = [text.index(stop) + len(stop) for stop in self.stop_strings if stop in text]
        return text[: min(ends, default=None)]

    def ends_turn(self, ids: Sequence[int]) -> bool:
        """Whether the last of a turn's ids completes a stop string or the longest turn, and no earlier one has."""
        if len(ids) == self.longest_turn:
            return True
        token = ids[-1]
        if self.stop_strings and token not in self._may_end:
            piece = self._decoded([token, token])  # twice, since a tokenizer may drop the first one's space
            self._may_end[token] = PART_OF_A_CHARACTER in piece or any(stop[-1] in piece for stop in self.stop_strings)
        if not self._may_end.get(token):
            return False
        longest = max(len(stop.encode()) for stop in self.stop_strings)
        tail = self._decoded(ids[-longest - 1 :])  # a token holds at least one byte
        return any(stop in tail for stop in self.stop_strings)

    def _decoded(self, ids: Sequence[int]) -> str:
        """Special tokens that do not end a response stay, because `</think>` may be one."""
        hidden = self.stop_ids if self.hides_special else self.stop_ids | {self.tokenizer.pad_token_id}
        shown = [token for token in ids if token not in hidden]
        return self.tokenizer.decode(shown, skip_special_tokens=self.hides_special, clean_up_tokenization_spaces=False)


@lru_cache(maxsize=32)  # sequences share the work on their prompt only if their `ends_turn` is the same object's
def with_limits(tokens: ResponseTokens, stop_strings: tuple[str, ...], longest_turn: int | None) -> ResponseTokens:
    """With further limits on each turn."""
    return replace(tokens, stop_strings=(*tokens.stop_strings, *stop_strings), longest_turn=longest_turn)


def declared_stop_ids(*holders: Any) -> frozenset[int]:
    """Every id that one of these configs or tokenizers calls an end."""
    ids: set[Any] = set()
    for holder in holders:
        declared = getattr(holder, "eos_token_id", None)
        ids.update(declared if isinstance(declared, list) else [declared])
    return frozenset(ids - {None})


def undeclared_end_of_turn(tokenizer: Any, declared: frozenset[int]) -> int | None:
    """The token with which the chat template ends the assistant's turn, unless a declared stop token does that."""
    conversation = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": REPLY}]
    try:
        rendered = tokenizer.apply_chat_template(conversation, tokenize=False)
    except (TemplateError, TypeError, ValueError):  # the data's own prompts will show what is wrong with it
        return None
    _, found, rest = rendered.partition(REPLY)
    if not found:
        return None
    ids = tokenizer(rest.lstrip(), add_special_tokens=False)["input_ids"]
    added = tokenizer.added_tokens_decoder
    closing = list(takewhile(lambda token: token in added and token != tokenizer.unk_token_id, ids))
    if not closing or declared.intersection(closing):
        return None
    return closing[-1]
