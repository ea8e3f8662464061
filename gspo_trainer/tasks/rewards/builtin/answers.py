"""What the model gave as its answer. Built-in rewards, games and agents all get it from these functions."""

import re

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


def completion_text(completion: str | Messages) -> str:
    """Return the text of a response that is given in TRL's form, which is text or messages. Of those, the last."""
    if isinstance(completion, str):
        return completion
    return completion[-1]["content"]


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
    if closed_blocks:
        return ""
    return None


def given_answer(completion: str, prompt_text: str = "") -> str:
    """Return the text that holds the answer: that of the <answer> tags, or else all that follows the thinking."""
    reply = after_thinking(completion, prompt_text)
    tagged = tagged_answer(reply)
    if tagged is not None:
        return tagged
    return reply.strip()


def text_to_rate(completion: str | Messages, prompt_text: str, answer_only: bool) -> str | None:
    """Return what a judge or a reward model should read. Give None if the model never finished thinking."""
    text = completion_text(completion)
    if is_still_thinking(text, prompt_text):
        return None
    if answer_only:
        return given_answer(text, prompt_text)
    return without_special_tokens(text)
