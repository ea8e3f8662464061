"""The built-in `math` reward. We choose which text is the final answer; math-verify decides what equals what."""

import logging
import re
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from gspo_trainer.rewards.text import NUMBER, after_thinking

# Its own time limits use signals, which only a main thread can. The worker's deadline stands in for them.
logging.getLogger("math_verify").setLevel(logging.ERROR)

BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
HASHES = re.compile(r"####[ \t]*(\S.*)")
PROSE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}(?![a-zA-Z(])")


def math(completion: str, answer: Any) -> float | None:
    """1 if the response's final answer equals the gold one; None if the gold cannot be read."""
    gold = _gold(answer)
    if not gold:
        return None
    return float(verify(gold, _final_answer(after_thinking(completion)), timeout_seconds=None))


def _gold(answer: Any) -> list[Any]:
    return [] if answer is None else _parse_gold(str(answer).strip())


vars(math)["can_use_answer"] = _gold


@lru_cache(maxsize=4096)
def _parse_gold(text: str) -> list[Any]:
    # LaTeX would read a word such as "unknown" as a product of letters, which a response could then match.
    unmarked = not (BOX.search(text) or HASHES.search(text) or PROSE.search(text) or re.search(r"(?<!\\)\$", text))
    return _expression(text) if unmarked else _final_answer(text)


def _final_answer(text: str) -> list[Any]:
    """The last box; or what follows the last ####; or the last mathematics in the text."""
    if (boxed := _last_box(text)) is not None:
        return _expression(boxed)
    marked = HASHES.findall(text)
    if marked and not PROSE.match(marked[-1]):  # a Markdown heading starts with a word
        text = marked[-1]
        if not PROSE.search(text) and (found := _expression(text.strip(" *.$"))):
            return found
    text = text.replace("**", "").strip()
    if "\\" in text and not PROSE.search(text) and (found := _expression(text.strip("$."))):
        return found
    return parse(text, fallback_mode="no_fallback", parsing_timeout=None)


def _expression(latex: str) -> list[Any]:
    latex = latex.strip()
    if NUMBER.fullmatch(latex):
        latex = re.sub(r"^(-?)0+(?=\d)", r"\1", latex.replace(",", ""))
    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)


def _last_box(text: str) -> str | None:
    for opening in reversed(list(BOX.finditer(text))):
        depth = 1
        for brace in re.finditer(r"(?<!\\)[{}]", text[opening.end() :]):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return text[opening.end() : opening.end() + brace.start()]
    return None
