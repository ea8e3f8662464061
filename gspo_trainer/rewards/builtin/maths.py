"""The built-in `math` reward. It chooses which text is the final answer, in the response and in the gold one."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy

from gspo_trainer.rewards.builtin import answers, notation
from gspo_trainer.rewards.builtin.maths_equality import are_equal
from gspo_trainer.rewards.builtin.maths_parsing import (
    LONGEST_UNMARKED_VALUE,
    Quantity,
    parse_prose,
    parse_together,
    parse_values,
    read_quantity,
    with_products_spaced,
)
from gspo_trainer.rewards.builtin.written_numbers import PLAIN_NUMBER, units_differ

GOLD_TYPES = (str, int, float, Decimal)
NOT_ANSWERS = frozenset(("", "n/a", "n.a.", "na", "no"))  # LaTeX would read them as algebra
NOT_IN_A_SENTENCE = re.compile(r"[^a-zA-Z\s.,;:!?'\"_-]")
CHOICE_LETTER = re.compile(r"[A-J]")
ALGEBRA = re.compile(r"[-+*/^(){}\d. ]*+(?:[a-z]{1,2}+(?![a-z])[-+*/^(){}\d. ]*+)++")
ATTACHED_LETTER = re.compile(r"\d[a-z](?![a-z])")
UNESCAPED_DOLLAR = re.compile(r"(?<!\\)\$")


def math(completion: str, answer: Any, prompt_text: str = "", truncated: bool = False) -> float | None:
    """Give 1 if the response's final answer equals the gold one, or None if the gold one cannot be read."""
    if not can_use_answer(answer):
        return None
    if truncated and answers.lacks_final_answer(completion):
        return 0.0
    given = answers.given_answer(completion, prompt_text)
    golds = _gold_expressions([gold for gold in notation.alternatives(answer) if not units_differ(given, str(gold))])
    reply = answers.after_thinking(completion, prompt_text)
    tagged = answers.tagged_answer(reply)
    text = _respelled(reply if tagged is None else tagged)
    if _any_equal(golds, _final_answer(text, is_only_the_answer=tagged is not None)):
        return 1.0
    # Only a gold that is more than a number can be matched by a list, so a list of guesses earns nothing.
    compound_golds = [gold for gold in golds if not _is_one_number(gold)]
    return float(bool(compound_golds) and _any_equal(compound_golds, _listed_answers(text)))


def may_use_answer(answer: Any) -> bool:
    """Rule out, without parsing, a gold answer that is empty or only words. `can_use_answer` may rule out more."""
    if isinstance(answer, list):
        return any(map(may_use_answer, answer))
    if not isinstance(answer, GOLD_TYPES):
        return False
    text = str(answer).strip()
    if len(text) <= 4 and text.lower() in NOT_ANSWERS:
        return False
    # LaTeX would read a word such as "unknown" as a product of letters, which a response could then match.
    return NOT_IN_A_SENTENCE.search(text) is not None or notation.WORD.search(text) is None


def can_use_answer(answer: Any) -> bool:
    """Tell whether the gold answer can be read. Unless it is a plain number, this parses it."""
    if isinstance(answer, GOLD_TYPES) and PLAIN_NUMBER.fullmatch(str(answer)):
        return True
    return bool(_gold_expressions(answer))


# Loading looks for these attributes, to drop the rows whose gold answer cannot be read.
vars(math).update(may_use_answer=may_use_answer, can_use_answer=can_use_answer)


def _respelled(text: str) -> str:
    return with_products_spaced(notation.in_parser_spelling(notation.in_latex_notation(text)))


def _any_equal(golds: list[Any], readings: list[Any]) -> bool:
    return any(are_equal(gold, given) for gold in golds for given in readings)


def _is_one_number(gold: Any) -> bool:
    if isinstance(gold, Quantity):
        return True
    if isinstance(gold, sympy.Eq):
        gold = gold.rhs
    return isinstance(gold, sympy.Expr) and gold.is_number


def _gold_expressions(answer: Any) -> list[Any]:
    """Parse the expressions that count as right. Each item of a list is an alternative."""
    expressions = []
    for item in filter(may_use_answer, notation.alternatives(answer)):
        expressions.extend(_gold_expressions(item) if isinstance(item, list) else _parse_gold(str(item)))
    return expressions


@lru_cache(maxsize=4096)
def _parse_gold(gold: str) -> list[Any]:
    text = _respelled(answers.given_answer(gold))
    if not may_use_answer(text):
        return []
    boxes = answers.filled_boxes(text)
    if boxes:
        return parse_together(_different_values(answers.distinct_contents(boxes)))
    if answers.after_last_hashes(text) is not None:
        return _final_answer(text, is_only_the_answer=False)

    is_one_expression = "\n" not in text or "\\" in text
    if is_one_expression and not notation.has_words(text):
        found = parse_values(text)
        if found or not UNESCAPED_DOLLAR.search(text):
            # 5 + 3 = 8 means 8.
            return [each.rhs if isinstance(each, sympy.Eq) and not each.free_symbols else each for each in found]
    values = notation.gold_list(text)
    if len(values) > 1:
        return parse_together(values)
    return _final_answer(text, is_only_the_answer=True)


def _different_values(texts: list[str]) -> list[str]:
    """Keep one text of each value: a solution may box its result twice, in two forms."""
    kept: list[str] = []
    kept_readings: list[Any] = []
    for text in reversed(texts):
        readings = parse_values(text)
        if not _any_equal(kept_readings, readings):
            kept.insert(0, text)
            kept_readings.extend(readings)
    return kept


def _final_answer(text: str, is_only_the_answer: bool) -> list[Any]:
    """Parse the last box, or what follows the last ####, or a closing number in bold, or the last mathematics."""
    boxes = answers.filled_boxes(text)
    if boxes:
        return parse_values(boxes[-1].content)

    marked = answers.after_last_hashes(text)
    if marked is not None:
        text = marked.strip()  # from here on, the rest of the response is ignored
        is_only_the_answer = True
    if is_only_the_answer and (found := _parse_answer_line(text)):
        return found

    statement = answers.last_statement(text) or text.strip()
    if _is_misread_in_prose(statement) and (found := parse_values(statement)):
        return found

    bold = answers.closing_bold_number(text)
    if bold is not None:
        return parse_values(bold)

    text = text.replace("**", "").strip()
    if answers.find_boxes(text):  # the box is empty, so the last number of the working is not the answer
        return parse_prose(text, only_if_stated=True)
    is_bare_latex = "\\" in text and not notation.has_words(text)
    if is_bare_latex and len(notation.split_values(text)) == 1 and (found := parse_values(text)):
        return found
    return parse_prose(text)


def _is_misread_in_prose(statement: str) -> bool:
    """Tell whether this is a value of which math-verify would find only a number, or nothing: 4:30, -2t or (B)."""
    if len(statement) > LONGEST_UNMARKED_VALUE:
        return False
    value = notation.without_delimiters(statement).strip("* ")
    if read_quantity(value) or answers.labelled_choice(value) or CHOICE_LETTER.fullmatch(value):
        return True
    return bool(ALGEBRA.fullmatch(value) and ATTACHED_LETTER.search(value)) and not notation.has_words(value)


def _parse_answer_line(line: str) -> list[Any]:
    """Parse a line that is one or more values, each perhaps followed by words that describe it."""
    if "\n" in line and "\\begin" not in line:
        return []
    if all(not notation.has_words(piece) or notation.leading_value(piece) for piece in notation.split_values(line)):
        return parse_values(line)
    return parse_values(notation.leading_value(line) or "")


def _listed_answers(text: str) -> list[Any]:
    """Parse each way in which the text may give several values: in several boxes, or among words."""
    if answers.find_boxes(text):
        lists = answers.boxed_lists(text)
    else:
        text = answers.after_last_hashes(text) or text.strip()
        lists = notation.stated_lists(text)
        if not notation.has_words(text):
            lists.append([text])
        lists = [values for values in lists if len("".join(values)) <= LONGEST_UNMARKED_VALUE]
    return [reading for values in dict.fromkeys(map(tuple, lists)) for reading in parse_together(list(values))]
