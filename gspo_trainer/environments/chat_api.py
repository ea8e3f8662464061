"""OpenAI's chat completions format: reads a request's messages, and writes a reply whole or as a stream of events."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from gspo_trainer.data.chat_template import ChatTemplate
from gspo_trainer.data.columns import BadRow, Tools, ignore
from gspo_trainer.data.images import with_pictures
from gspo_trainer.data.messages import function_name, read_messages
from gspo_trainer.environments.chat_format import Message
from gspo_trainer.pictures import Picture, as_parts
from gspo_trainer.types import Messages

MODEL_NAME = "policy"
Body = dict[str, Any]
HONOURED = {"messages", "tools", "stream", "stream_options", "stop", "max_tokens", "max_completion_tokens"}
FROM_THE_RUN = {"model", "temperature", "top_p", "top_k", "seed"}  # the objective holds only for the run's sampling
BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# Any other field is refused, unless it is empty or asks for what happens anyway.
ALLOWED_VALUES: dict[str, list[Any]] = {
    "n": [1],
    "tool_choice": ["auto", "none"],
    "response_format": [{"type": "text"}],
    "parallel_tool_calls": [True],
}


class TurnOptions(NamedTuple):
    """What a request asks of its one turn."""

    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    may_call: bool = True


PLAIN_TURN = TurnOptions()


class Reply(NamedTuple):
    """One turn of the model."""

    message: Message
    is_cut_off: bool
    prompt_tokens: int = 0
    sampled_tokens: int = 0


def read_request(body: Body, template: ChatTemplate) -> tuple[Messages, Tools | None]:
    """The messages and the tools, as a chat template takes them. Raises `BadRow` if they cannot be served."""
    sent = body.get("messages")
    if not isinstance(sent, list) or not all(isinstance(message, dict) for message in sent):
        raise BadRow("messages must be a list of messages.")
    messages = read_messages(list(map(_for_template, sent)), lambda role, _: template.role_for(role), ignore)
    tools = body.get("tools") or None
    if tools and not (isinstance(tools, list) and all(map(function_name, tools))):
        raise BadRow("tools must be a list of functions, each with a name.")
    return with_pictures(messages, [], folder=None), tools


def for_a_client(messages: Messages) -> Messages:
    """The messages as a request holds them, with each picture in a part of its own."""

    def part(each: str | Picture) -> Body:
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return {"type": "image_url", "image_url": {"url": each.as_url()}}

    return [
        {"role": each["role"], "content": list(map(part, as_parts(each)))} if "images" in each else each
        for each in messages
    ]


def read_options(body: Body) -> TurnOptions:
    """Raises `BadRow` for a field that cannot be honoured."""
    for name in sorted(body.keys() - HONOURED - FROM_THE_RUN - BOOKKEEPING):
        if name in ALLOWED_VALUES and body[name] not in (None, *ALLOWED_VALUES[name]):
            allowed = " or ".join(map(json.dumps, ALLOWED_VALUES[name]))
            raise BadRow(f"{name} must be {allowed}: each call gets one reply, which is sampled with no constraint.")
        if name not in ALLOWED_VALUES and body[name]:
            raise BadRow(f"{name} is not supported in training. Leave it out.")
    stop = body.get("stop") or []
    stop = stop if isinstance(stop, list) else [stop]
    if not all(text and isinstance(text, str) for text in stop):
        raise BadRow("stop must be a text, or a list of texts that are not empty.")
    limits = [body[name] for name in ("max_tokens", "max_completion_tokens") if body.get(name) is not None]
    if not all(isinstance(limit, int) and limit > 0 for limit in limits):
        raise BadRow("max_tokens and max_completion_tokens must be whole numbers above 0.")
    return TurnOptions(tuple(stop), min(limits, default=None), body.get("tool_choice") != "none")


def completion(request: Body, reply: Reply) -> Body:
    """The answer to a request that is not streamed."""
    choice = {"index": 0, "message": _message(reply), "finish_reason": _finish_reason(reply), "logprobs": None}
    return _header(request, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}


def events(request: Body, reply: Reply) -> Iterator[str]:
    """The answer to a streamed request. The reply is complete by now, so it all comes in the first event."""
    header = _header(request, "chat.completion.chunk")
    delta = _message(reply)
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    chunks = [
        header | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        header | {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(reply)}]},
    ]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append(header | {"choices": [], "usage": _usage(reply)})
    for chunk in chunks:
        yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _for_template(sent: Message) -> Message:
    """Clients send a reply back with empty fields, which a template would take for real ones."""
    message = {key: value for key, value in sent.items() if value}
    message.setdefault("content", "")
    if "tool_calls" in message:
        try:
            message["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise BadRow("a tool call must have a function with a name, and its arguments as JSON.") from None
    return message


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _header(request: Body, kind: str) -> Body:
    model = request.get("model") or MODEL_NAME
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _message(reply: Reply) -> Message:
    message = dict(reply.message)
    if "tool_calls" in message:
        message["content"] = message["content"] or None
        message["tool_calls"] = []
        for call in reply.message["tool_calls"]:
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            message["tool_calls"].append(call | {"function": function})
    return message


def _finish_reason(reply: Reply) -> str:
    if reply.is_cut_off:
        return "length"
    return "tool_calls" if "tool_calls" in reply.message else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.sampled_tokens,
        "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
    }
