"""Writing out a conversation with a model's chat template, and finding the answers in what was written.

Few templates mark their answers. So each answer is taken to be what the template adds to the prompt that the model
would be given for it, up to the token that ends the turn.
"""

import contextlib
import datetime
import functools
import json
import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from warpwave.llm.sources import explained
from warpwave.llm.training.data.shapes import Chat, Message

_ASKED, _ANSWERED = "probe-asked", "probe-answered"
# Some templates write today's date, and a run that is resumed tomorrow must see the same tokens.
_TODAY = datetime.datetime(2026, 1, 1)
_ASKS_DATE = re.compile(r"""\bstrftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}


class Marked(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # half-open ranges of characters


class Writer:
    """`stops` are the tokens, as text, at which the model's generation ends."""

    def __init__(self, tokenizer: Any, stops: Collection[str]) -> None:
        self._tokenizer = tokenizer
        asked = [{"role": "user", "content": _ASKED}]
        answered = [*asked, {"role": "assistant", "content": _ANSWERED}]
        before, found, after = self._text(answered).partition(_ANSWERED)
        if not found or _ASKED not in before:
            raise ValueError("the model's chat template leaves out the messages that it is given")
        self._prompts = self._text(asked, to_reply=True) != self._text(asked)

        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        end = _end_of_turn(after, added, stops)
        self._trailer = after[end:] if end else ""  # The model never writes this.
        # With no token to end its turn, a model stops at the first of the next turn, or else must end the text.
        self._closings = dict.fromkeys(("user", "tool"), "" if end else tokenizer.eos_token or "")
        for role in () if end else self._closings:
            with contextlib.suppress(ValueError):  # Many templates know no tools.
                following = self._text([*answered, {"role": role, "content": _ASKED}]).partition(_ANSWERED + after)[2]
                self._closings[role] = next(filter(following.startswith, sorted(stops)), self._closings[role])

    def write(self, chat: Chat, note: Callable[[str], None]) -> list[Marked]:
        """One text, unless the template rewrites a turn once others follow it: that turn then ends a text of its own.

        So every answer is learnt as the model would write it, after the very prompt that it would see.
        """
        texts = self._texts_in_any_form(chat)
        if len(texts) > 1:
            note("conversations split into several examples, since the chat template rewrites earlier turns")
        written = _squeezed("".join(text for text, _ in texts))
        learnt = [x for i, x in enumerate(chat.messages[: chat.answers[-1] + 1]) if i in chat.answers or _is_prompt(x)]
        given = [message.get(key) for message in learnt for key in ("content", "reasoning_content", "thinking")]
        if any(isinstance(text, str) and _squeezed(text) not in written for text in given + _names(chat.tools)):
            note("conversations of which the chat template leaves out some text, reasoning or tools")
        return texts

    def _texts_in_any_form(self, chat: Chat) -> list[Marked]:
        try:
            return self._texts(chat)
        except ValueError:
            for empty in (None, ""):  # Transformers 5.27 drops a null, and then such a template finds no content.
                with contextlib.suppress(ValueError):
                    return self._texts(chat._replace(messages=[_as_openai_has_it(x, empty) for x in chat.messages]))
            raise

    def _texts(self, chat: Chat) -> list[Marked]:
        texts: list[Marked] = []
        for index in reversed(chat.answers):
            text, start = self._turn(chat, index)
            closed = text + self._closings["tool" if "tool_calls" in chat.messages[index] else "user"]
            if texts and texts[0].text.startswith(text):
                texts[0].answers.insert(0, (start, len(closed if texts[0].text.startswith(closed) else text)))
            else:
                texts.insert(0, Marked(closed, [(start, len(closed))]))
        return texts

    def _turn(self, chat: Chat, index: int) -> tuple[str, int]:
        """The conversation up to the end of that message, and where the model's part of it starts."""
        earlier, message = chat.messages[:index], chat.messages[index]
        whole = self._text([*earlier, message], chat.tools)
        prompt = self._text(earlier, chat.tools, to_reply=True)
        if "</think>" in (content := message["content"] or "") and _squeezed(content) not in _squeezed(whole):
            # DeepSeek-R1's template drops the reasoning even of the last turn, where the model does write it.
            probe = self._text([*earlier, message | {"content": _ANSWERED}], chat.tools)
            whole = content.join(probe.rsplit(_ANSWERED, 1))
        start = len(prompt)
        if not (self._prompts and whole.startswith(prompt)):
            probe = self._text([*earlier, {"role": "assistant", "content": _ANSWERED}], chat.tools)
            start = len(os.path.commonprefix([whole, probe.rpartition(_ANSWERED)[0]]))  # noqa: RUF071
        text = whole.removesuffix(self._trailer)
        if any(name not in text[start:] for name in _names(message.get("tool_calls"))):
            raise ValueError(f"message {index + 1} calls a tool, and the model's chat template does not write that")
        if not 0 < start < len(text):
            raise ValueError(f"cannot find message {index + 1} in what the model's chat template writes")
        return text, start

    def _text(self, messages: list[Message], tools: list[Any] | None = None, to_reply: bool = False) -> str:
        with explained("the model's chat template refuses the conversation"):
            template = _dated(self._tokenizer.get_chat_template(tools=tools))
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, add_generation_prompt=to_reply, tokenize=False
            )


def under_headings(chat: Chat, end: str) -> Marked:
    """An instruction, for a model with no chat template. `end` closes each answer."""
    text, answers = "", []
    for index, message in enumerate(chat.messages[: chat.answers[-1] + 1]):
        text += "\n\n" * bool(text) + _HEADINGS[message["role"]]
        start = len(text)
        text += message["content"] + end * (message["role"] == "assistant")
        if index in chat.answers:
            answers.append((start, len(text)))
    return Marked(text, answers)


@functools.lru_cache(maxsize=8)  # It is asked for at each rendering of each conversation.
def _dated(template: str) -> str:
    """With the date written in. Transformers 5.27 passes a template only plain data, so its clock cannot be swapped."""
    return _ASKS_DATE.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), template)


def _end_of_turn(after: str, added: list[str], stops: Collection[str]) -> int:
    """How much of what follows an answer the model writes: through the first added token, or 0 if there is none.

    If more follow with no gap, and generation stops only at one of those, then through that one.
    """
    present = "|".join(re.escape(token) for token in sorted(added, key=len, reverse=True) if token in after)
    if not present or not (run := re.search(f"(?:{present})+", after)):
        return 0
    tokens = list(re.finditer(present, run.group()))
    return run.start() + next((token for token in tokens if token.group() in stops), tokens[0]).end()


def _as_openai_has_it(message: Message, empty: str | None) -> Message:
    """DeepSeek's templates write a call only if its arguments are a string, and some only if the content is null."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or empty, "tool_calls": calls}


def _is_prompt(message: Message) -> bool:
    return message["role"] in ("system", "user")


def _names(tools: list[Any] | None) -> list[Any]:
    """Of tools, or of calls to them."""
    functions = (tool.get("function", tool) for tool in tools or () if isinstance(tool, dict))
    return [function.get("name") for function in functions if isinstance(function, dict)]


def _squeezed(text: str) -> str:
    """Without what templates are free to change."""
    return re.sub(r"\s+|</?think>", "", text)
