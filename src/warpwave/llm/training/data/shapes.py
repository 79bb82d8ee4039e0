"""What a record means, in each of the shapes that data sets come in. Errors do not say where the record is."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from warpwave.llm.documents import checked_text

Message = dict[str, Any]

_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "context", "input")  # Those that a record has are joined.
_SYSTEMS = ("system", "system_prompt")
_ANSWERS = ("completion", "output", "response", "answer")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


class Text(NamedTuple):
    text: str
    hides_answer: bool = False  # The record also has fields from which an answer could have been told.


class Completion(NamedTuple):
    prompt: str
    completion: str
    unused: tuple[str, ...] = ()  # fields that other shapes put in the prompt, and whose text this one lacks


class Chat(NamedTuple):
    messages: list[Message]  # as chat templates take them
    answers: list[int]  # the messages to learn
    tools: list[Any] | None = None
    is_instruction: bool = False  # It was not written as a chat, so it can do without a chat template.


def parse(record: Any) -> Text | Completion | Chat:
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        return Text(checked_text(record, "the text"))
    fields = _fields(record)
    chat, answer = (next((key for key in keys if key in fields), None) for keys in (_CHATS, _ANSWERS))
    questions = [key for key in _QUESTIONS if key in fields]
    if "text" in fields:
        text = Text(checked_text(fields["text"], "the text"), bool(chat or (questions and answer)))
        if text.text.strip() or not text.hides_answer:
            return text
    if chat and not (isinstance(fields[chat], str) and questions and answer):
        return _chat(fields, [], _listed(fields[chat], f'"{chat}"'))
    if not (questions and answer):
        raise ValueError(_unknown(record))
    if "prompt" in fields and list in (type(fields["prompt"]), type(fields[answer])):
        return _chat(fields, _turns(fields, "prompt", "user"), _turns(fields, answer, "assistant"))
    if "prompt" in fields and answer == "completion":
        prompt = _string(fields["prompt"], '"prompt"')
        others = {key: fields[key] for key in (*_SYSTEMS, *_QUESTIONS) if isinstance(fields.get(key), str)}
        unused = tuple(key for key in others if _string(others[key], f'"{key}"').strip() not in prompt)
        return Completion(prompt, _string(fields[answer], '"completion"'), unused)
    if "instruction" in fields and "prompt" in fields:  # That is then the whole record written out, answer and all.
        questions.remove("prompt")
    asked = [part for key in questions if (part := _string(fields[key], f'"{key}"')).strip()]
    turns = [*_history(fields), "\n\n".join(dict.fromkeys(asked)), _string(fields[answer], f'"{answer}"')]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return _chat(fields, [], messages)._replace(is_instruction=True)


def has_blank_text(record: Any) -> bool:
    text = _fields(record).get("text") if isinstance(record, Mapping) else None
    return isinstance(text, str) and not text.strip()


def _fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Keys in lower case. A null or a NaN is an absent field: tables saved as JSON fill their gaps with those."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        name = str(key).strip().lower()
        absent = value is None or (isinstance(value, float) and math.isnan(value))
        if not absent and (key == name or name not in fields):
            fields[name] = value
    return fields


def _unknown(record: Mapping[Any, Any]) -> str:
    fields = _fields(record)
    for key, value in record.items():
        if (name := str(key).strip().lower()) not in fields and name in ("text", *_CHATS, *_ANSWERS, *_QUESTIONS[:3]):
            what = "the text" if name == "text" else f'"{key}"'
            return f"{what} must be a {'list' if name in _CHATS else 'string'}, got {_shown(value)}"
    if {"role", "content"} <= fields.keys() or {"from", "value"} <= fields.keys():
        return 'the record is one message; write each conversation as {"messages": [...]}'
    if question := next((key for key in _QUESTIONS[:3] if key in fields), None):
        answer = {"instruction": "output", "prompt": "completion", "question": "answer"}[question]
        return f'the record has "{question}" and no "{answer}", only {_shown(list(record), 200)}'
    return (
        f'the record has no "text" field, only {_shown(list(record), 200)}; it needs "text", or "messages", '
        'or "prompt" and "completion", or "instruction" and "output"'
    )


def _chat(fields: dict[str, Any], prompt: list[Any], rest: list[Any]) -> Chat:
    """The assistant's messages in `rest` are the answers."""
    messages = [_message(given, f"message {number}") for number, given in enumerate([*prompt, *rest], start=1)]
    for message in messages[: len(prompt)]:
        message["weight"] = 0
    if not any(message["role"] == "assistant" for message in messages[len(prompt) :]):
        raise ValueError("the conversation has no message from the assistant, so there is nothing to learn")
    system = next((_string(fields[key], f'"{key}"') for key in _SYSTEMS if key in fields), "")
    if system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    roles, weights = [message["role"] for message in messages], [message.pop("weight", 1) for message in messages]
    # A greeting that opens the conversation answers nothing.
    asked = roles.index("user") if "user" in roles else 0
    answers = [
        index
        for index, message in enumerate(messages)
        if index > asked and roles[index] == "assistant" and weights[index]
        if message["content"].strip() or message.get("tool_calls")
    ]
    return Chat(messages, answers, [_tool(tool) for tool in _listed(fields.get("tools") or [], '"tools"')] or None)


def _tool(given: Any) -> dict[str, Any]:
    """ShareGPT lists bare functions, and templates take each inside a wrapper."""
    if not isinstance(given, Mapping):
        raise ValueError(f'each of "tools" must be an object, got {_shown(given)}')
    return {"type": "function", "function": dict(given)} if "name" in given and "type" not in given else dict(given)


def _turns(fields: dict[str, Any], key: str, role: str) -> list[Any]:
    given = fields[key]
    return given if isinstance(given, list) else [{"role": role, "content": _string(given, f'"{key}"')}]


def _history(fields: dict[str, Any]) -> list[str]:
    pairs = _listed(fields.get("history") or [], '"history"')
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f'"history" must be a list of [question, answer] pairs, got {_shown(pairs)}')
    return [_string(text, '"history"') for pair in pairs for text in pair]


def _message(given: Any, what: str) -> Message:
    if not isinstance(given, Mapping):
        raise ValueError(f'{what} must be an object with "role" and "content", got {_shown(given)}')
    fields = _fields(given)
    named = fields.pop("role", fields.pop("from", None))
    if named is None:
        raise ValueError(f'{what} has no "role", only {_shown(list(given), 200)}')
    if (role := _ROLES.get(name := str(named).strip().lower())) is None:
        raise ValueError(f"{what} has the role {_shown(named)}; it must be system, user, assistant or tool")
    content = fields.pop("content", fields.pop("value", fields.pop("text", None)))
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if name == "function_call":
        content, calls = None, content
    if content is None and not calls:
        raise ValueError(f'{what} has no "content"')
    if calls:
        calls = _decoded(calls, f"the tool calls of {what}")
        fields["tool_calls"] = [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    if "weight" in fields:
        if (weight := _decoded(fields["weight"], f"the weight of {what}")) not in (0, 1):
            raise ValueError(f"the weight of {what} must be 0 or 1, got {_shown(weight)}")
        fields["weight"] = weight
    return {"role": role, "content": _content(content, role, f"the content of {what}"), **fields}


def _content(content: Any, role: str, what: str) -> str:
    parts = content if isinstance(content, list) else [] if content is None else [content]
    if role == "tool" and not isinstance(content, str) and not (parts and all(map(_is_text_part, parts))):
        return json.dumps(content, ensure_ascii=False)  # A tool's result may be any JSON.
    for part in parts:
        if isinstance(part, Mapping) and not _is_text_part(part):
            raise ValueError(f"{what} has a part that is not text, {_shown(part)}; only text can be trained on")
    return "".join(_string(_fields(part)["text"] if isinstance(part, Mapping) else part, what) for part in parts)


def _is_text_part(part: Any) -> bool:
    fields = _fields(part) if isinstance(part, Mapping) else {}
    return "text" in fields and str(fields.get("type", "text")).strip().lower() in _TEXT_PARTS


def _call(given: Any, what: str) -> dict[str, Any]:
    """Templates take the arguments as an object. In the string that OpenAI's format has, they would be quoted twice."""
    call = _fields(given) if isinstance(given, Mapping) else {}
    function = _fields(call["function"]) if isinstance(call.get("function"), Mapping) else call
    if not isinstance(function.get("name"), str):
        raise ValueError(f'a tool call of {what} has no "name": {_shown(given)}')
    arguments = _decoded(function.get("arguments") or {}, f"the arguments of a tool call of {what}")
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _string(value: Any, what: str) -> str:
    """Spreadsheets save an answer such as 42 as a number."""
    return checked_text(json.dumps(value) if type(value) in (int, float) else value, what)


def _decoded(value: Any, what: str) -> Any:
    """Tables keep what is nested as a string of JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{what} must be JSON, got the string {_shown(value)}") from None


def _listed(value: Any, what: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _decoded(value, what)
    if not isinstance(value, list):
        raise ValueError(f"{what} must be a list, got {_shown(value)}")
    return value


def _shown(value: Any, most: int = 60) -> str:
    return json.dumps(value, default=repr)[:most]
