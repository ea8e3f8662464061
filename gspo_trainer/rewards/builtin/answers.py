r"""What the model gave as its answer. Built-in rewards, games and agents all get it from these functions.

They find what follows the thinking, and in that the marks of a final answer: tags, \boxed{}, ####, bold or "answer is".
"""

import re
from typing import NamedTuple

from gspo_trainer.rewards.builtin.notation import NUMBER
from gspo_trainer.types import Messages

# Of gpt-oss's channels, only the final one is the answer. `<|channel>thought` is Gemma 4's.
THINKING_START = re.compile(
    r"<think>|<thinking>|\[THINK\]|<\|channel>(?:thought)?|<\|channel\|>(?:analysis|commentary)(?:<\|message\|>)?"
)
THINKING_END = re.compile(
    r"</think>|</thinking>|\[/THINK\]|<channel\|>|<\|channel\|>final(?:[ \w]|<\|constrain\|>){0,20}<\|message\|>"
)
NEXT_CHANNEL = r"<\|end\|><\|start\|>assistant"
THINKING_MARKUP = re.compile(f"{THINKING_START.pattern}|{THINKING_END.pattern}|{NEXT_CHANNEL}")
ANSWER_START = re.compile(r"<answer>", re.IGNORECASE)
ANSWER_END = re.compile(r"</answer>", re.IGNORECASE)
# A reward has no tokenizer, so special tokens are known by their usual shapes. DeepSeek's have wide bars.
SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c][^\s<>|\uff5c]{1,60}[|\uff5c]>"
    r"|<\|(?:turn|tool_response)>|<turn\|>|</?s>"
    r"|<(?:unk|pad|bos|eos|mask|(?:start|end)_of_\w{1,20}|(?:extra_id_|unused|SPECIAL_)\d{1,5})>"
    r"|\[(?:UNK|PAD|CLS|SEP|MASK|/?INST|control_\d{1,5})\]"
)
LONGEST_THINKING_START = 40

BOX_OR_BRACE = re.compile(
    r"(?P<opening>\\(?:boxed|fbox)\s*\{)"
    r"|\\boxed[ \t]*(?P<unbraced>(?:-?\d|-?\\[a-zA-Z]|[a-zA-Z](?=\$))(?:(?!\\[)\]]|\\boxed)[^\s$])*)"
    r"|(?<!\\)[{}]"
)
# A box that only shows the format holds spacing, dots or the word "answer".
PLACEHOLDER = re.compile(r"(?:[\s{}<>.?_~\u2026]|\\[,;! ]|\\(?:q?quad|text|phantom|[lc]?dots)|your|final|answer)*+")
CORRECTION = re.compile(r"(?i)\b(?:no|not|wait|actually|instead|wrong|mistake)\b")
HASHES = re.compile(r"####[ \t]*(\S.*)")
HEADING = re.compile(r"\**(?:\d+[.)]\s+\**)?[a-zA-Z]{3,}+(?!\()")  # Markdown's ####, not GSM8K's
BOLD_NUMBER = re.compile(rf"\*\*\\?\$?({NUMBER.pattern})\*\*")
STATEMENT = re.compile(r"(?i)\banswer(?:\*\*)?(?: is\b:?|:)(?:\*\*)?\s*+")
STATEMENT_END = re.compile(r"\n|(?<![ap])\.(?=\s)")  # not within "p. m."
LONGEST_STATEMENT = 200  # characters
CHOICE = re.compile(
    r"(?:\\(?:text(?:bf|rm)?|math(?:rm|bf))\{ ?)?\(?(?P<letter>[A-J])\)(?:\\? ?\}|(?=\\? |\Z))"
    r"(?:\\[ ,;]|\\q?quad|[ ~])*+(?P<value>(?![+*/^=]).*)"
)
OTHER_CHOICE = re.compile(r"\b[A-J]\)|\b(?:or|and) [A-J]\b")


class Box(NamedTuple):
    """Holds the content of one box, and where the whole box starts and ends in the text."""

    content: str
    start: int
    end: int


def completion_text(completion: str | Messages) -> str:
    """Return the text of a response that is given in TRL's form, which is text or messages. Of those, the last."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def without_special_tokens(text: str) -> str:
    """Remove control tokens such as <|im_start|>, which are no part of what the model said."""
    return SPECIAL_TOKEN.sub("", text)


def prompt_opens_thinking(prompt_text: str) -> bool:
    """Tell whether the prompt ends by opening a thinking block. One that only mentions the tag does not."""
    ending = prompt_text.rstrip()[-LONGEST_THINKING_START:]
    return any(start.end() == len(ending) for start in THINKING_START.finditer(ending))


def is_still_thinking(completion: str, prompt_text: str = "") -> bool:
    """Tell whether the response ends inside a thinking block, whether it or the prompt opened that block."""
    *thoughts, rest = THINKING_END.split(completion)
    if THINKING_START.search(rest):
        return True
    return not thoughts and prompt_opens_thinking(prompt_text)


def split_thinking(completion: str, prompt_text: str = "") -> tuple[str, str]:
    """Return the reasoning without its markup, and all that follows it. Nothing follows a block that never closes."""
    reply = "" if is_still_thinking(completion, prompt_text) else THINKING_END.split(completion)[-1]
    thoughts = map(str.strip, THINKING_MARKUP.split(completion.removesuffix(reply)))
    return "\n".join(filter(None, thoughts)), reply


def after_thinking(completion: str, prompt_text: str = "") -> str:
    """Return what the model said after its last thinking block, which is nothing if it never closed that block."""
    return without_special_tokens(split_thinking(completion, prompt_text)[1])


def tagged_answer(reply: str) -> str | None:
    """Find what the last filled <answer> block holds. Give None if the reply has no such tags."""
    *closed_blocks, rest = ANSWER_END.split(reply)
    for index, block in reversed(list(enumerate(closed_blocks))):
        *before, content = ANSWER_START.split(block)
        is_opened = bool(before) or index == 0  # the prompt may have opened the first
        if is_opened and content.strip(". \t\n"):
            return content.strip()
    *before, content = ANSWER_START.split(rest)
    if before:  # a stop string may have taken the closing tag
        return content.strip()
    return "" if closed_blocks else None


def given_answer(completion: str, prompt_text: str = "") -> str:
    """Return the text that holds the answer: that of the <answer> tags, or else all that follows the thinking."""
    reply = after_thinking(completion, prompt_text)
    tagged = tagged_answer(reply)
    return reply.strip() if tagged is None else tagged


def text_to_rate(completion: str | Messages, prompt_text: str, answer_only: bool) -> str | None:
    """Return what a judge or a reward model should read. Give None if the model never finished thinking."""
    text = completion_text(completion)
    if is_still_thinking(text, prompt_text):
        return None
    return given_answer(text, prompt_text) if answer_only else without_special_tokens(text)


def find_boxes(text: str) -> list[Box]:
    """List the boxes that close, in order. Of nested boxes only the innermost counts."""
    boxes: list[Box] = []
    open_braces = []
    for token in BOX_OR_BRACE.finditer(text):
        if token["unbraced"]:
            boxes.append(Box(token["unbraced"].rstrip(".,;:*"), token.start(), token.end()))
        elif token[0] != "}":
            open_braces.append(token)
        elif open_braces:
            opening = open_braces.pop()
            holds_a_box = bool(boxes) and boxes[-1].start > opening.start()
            if opening["opening"] and not holds_a_box:
                boxes.append(Box(text[opening.end() : token.start()], opening.start(), token.end()))
    return boxes


def filled_boxes(text: str) -> list[Box]:
    """List the boxes that hold an answer."""
    return [box for box in find_boxes(text) if not PLACEHOLDER.fullmatch(box.content)]


def boxed_lists(text: str) -> list[list[str]]:
    """List the ways in which boxes may give several values: all since the last correction, or the last line's."""
    standing: list[Box] = []
    on_last_line: list[Box] = []
    for box in filled_boxes(text):
        gap = text[standing[-1].end : box.start] if standing else ""
        if CORRECTION.search(gap):
            standing = []
            on_last_line = []
        elif "\n" in gap:
            on_last_line = []
        standing.append(box)
        on_last_line.append(box)
    return [distinct_contents(standing), distinct_contents(on_last_line)]


def distinct_contents(boxes: list[Box]) -> list[str]:
    """List what the boxes hold, once each and in order."""
    return list(dict.fromkeys(box.content for box in boxes))


def after_last_hashes(text: str) -> str | None:
    """Find the rest of the line after the last #### that is not a Markdown heading."""
    return next((line for line in reversed(HASHES.findall(text)) if not HEADING.match(line)), None)


def lacks_final_answer(completion: str) -> bool:
    """Tell whether a cut-off response has no closed <answer> tags, no closed box and no whole #### line."""
    reply = after_thinking(completion)
    if tagged_answer(reply.lower().rpartition("</answer>")[0] + "</answer>") or filled_boxes(given_answer(completion)):
        return False
    line = after_last_hashes(given_answer(completion)) or ""
    return not (NUMBER.search(line) and line in (after_last_hashes(reply.rpartition("\n")[0]) or ""))


def last_statement(text: str) -> str | None:
    """Find the rest of the sentence after the last "answer is" or "answer:"."""
    start = max((statement.end() for statement in STATEMENT.finditer(text)), default=None)
    if start is None:
        return None
    sentence = STATEMENT_END.split(text[start:], maxsplit=1)[0]
    return sentence if len(sentence) <= LONGEST_STATEMENT else None


def labelled_choice(text: str) -> tuple[str, str] | None:
    """Split one option of a multiple-choice question, such as "(B) 12", into its letter and its value."""
    choice = CHOICE.fullmatch(text)
    if choice is None or OTHER_CHOICE.search(choice["value"]):
        return None
    return choice["letter"], choice["value"]


def closing_bold_number(text: str) -> str | None:
    """Find the last bold number on the last line, unless another answer seems to follow it."""
    last_line = text.strip().rpartition("\n")[2]
    matches = list(BOLD_NUMBER.finditer(last_line))
    if not matches or re.search(r"(?i)=|answer", last_line[matches[-1].end() :]):
        return None
    return matches[-1][1]
