"""How a conversation is written out for a model, and how the model's turn in it ends."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from warpwave.llm.sources import explained
from warpwave.llm.vocabulary import Vocabulary

_TRANSCRIPT = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ {'user': 'User: ', 'assistant': 'Assistant: '}.get(message.role, '') + message.content + '\\n' }}"
    "{% endfor %}Assistant:"
)
_ASKED, _ANSWERED = "probe-asked", "probe-answered"


class Template:
    """`source` is Jinja, or None for the tokenizer's. It is tried at once, on a conversation that has `opening`."""

    def __init__(self, vocabulary: Vocabulary, source: str | None, opening: Sequence[Mapping[str, Any]]) -> None:
        self._vocabulary, self._source = vocabulary, source
        self.stop: list[str] = []
        if source is None and not vocabulary.tokenizer.chat_template:
            warnings.warn(
                "the model has no chat template, so the turns are written as User: and Assistant:", stacklevel=4
            )
            self._source, self.stop = _TRANSCRIPT, ["\nUser:"]
        asked = [*opening, {"role": "user", "content": _ASKED}]
        if _ASKED not in self._text(asked):
            raise ValueError("the chat template leaves out the user's message; it must be Jinja that writes `messages`")
        after = self._text([*asked, {"role": "assistant", "content": _ANSWERED}], False).partition(_ANSWERED)[2]
        # Many checkpoints list only the token that ends a text, and not the one that ends a turn.
        closing = vocabulary.encode(after.lstrip(), opened=False)[:1]
        self.stop_tokens = vocabulary.stop_tokens.union(x for x in closing if x in vocabulary.special)

    def tokens(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Up to where the model's reply starts."""
        return self._vocabulary.encode(self._text(messages), opened=False)

    def _text(self, messages: Sequence[Mapping[str, Any]], to_reply: bool = True) -> str:
        tokenizer = self._vocabulary.tokenizer
        system = ", which has a system message" if messages[0]["role"] == "system" else ""
        with explained(f"the chat template refuses the conversation{system}"):
            return tokenizer.apply_chat_template(
                messages, chat_template=self._source, add_generation_prompt=to_reply, tokenize=False
            )
