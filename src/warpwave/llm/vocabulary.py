"""A model's tokenizer, and the tokens that end a reply."""

import os
from collections.abc import Mapping
from typing import Any

from warpwave.llm import tokenizer_files
from warpwave.llm.sources import folder_at
from warpwave.quant.formats.folder import Folder

_GENERATION = "generation_config.json"
_UNSETTLED = 64  # tokens at the end of a text that more text could change


class Vocabulary:
    """A model with no usable tokenizer still takes ids, so `fault` is raised only when text is met."""

    def __init__(self, tokenizer: Any, stop_tokens: frozenset[int] = frozenset(), fault: str = "") -> None:
        self._tokenizer, self._fault = tokenizer, fault or "the model has no tokenizer"
        self.stop_tokens = stop_tokens | _ids(getattr(tokenizer, "eos_token_id", None), "the tokenizer")

    @classmethod
    def of(cls, folder: Folder, config: Mapping[str, Any], given: Any = None) -> "Vocabulary":
        """`given` is a tokenizer, or where to find one, in place of the folder's."""
        stops = _ids(config.get("eos_token_id"), folder.path("config.json"))
        if _GENERATION in folder.names:
            stops |= _ids(folder.read_json(_GENERATION).get("eos_token_id"), folder.path(_GENERATION))
        if isinstance(given, str | os.PathLike):
            return cls(tokenizer_files.read(folder_at(given, "tokenizer"), config["model_type"]), stops)
        if given is not None and not hasattr(given, "apply_chat_template"):
            raise TypeError(f"tokenizer must be a folder, a Hub id or Transformers', not {type(given).__name__}")
        try:
            return cls(tokenizer_files.read(folder, config["model_type"]) if given is None else given, stops)
        except ValueError as error:
            return cls(None, stops, f"{str(error).rstrip('.')}. Give another with tokenizer= or --tokenizer")

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ValueError(self._fault)
        return self._tokenizer

    @property
    def special(self) -> frozenset[int]:
        """The tokens that stand for no text."""
        return frozenset(number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special)

    def encode(self, text: str, opened: bool = True) -> list[int]:
        """If `opened`, with whatever token the model's texts start with."""
        tokenizer = self.tokenizer
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at character {error.start}; is it UTF-8?") from None
        ids, own = (tokenizer(x, add_special_tokens=opened, verbose=False)["input_ids"] for x in (text, ""))
        # Some checkpoints keep the setting that closed each text in training. And a text may bring its own start.
        if own[-1:] == ids[-1:] == [tokenizer.eos_token_id] and own != [tokenizer.bos_token_id]:
            ids = ids[:-1]
        return ids[1:] if own and ids[:2] == [tokenizer.bos_token_id] * 2 else ids

    def beginning(self, text: str, count: int) -> list[int]:
        """`encode(text)[:count]`, without the time and the memory that all of a huge text would take."""
        length = 8 * (count + _UNSETTLED)
        while len(ids := self.encode(text[:length])) < count + _UNSETTLED and length < len(text):
            length *= 4
        return ids[:count]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _ids(given: Any, where: str) -> frozenset[int]:
    ids = [x for x in (given if isinstance(given, list) else [given]) if x is not None]
    if not all(type(x) in (int, float) and x % 1 == 0 for x in ids):
        raise ValueError(f"{where}: eos_token_id is {given!r}; it must be a token's id, or a list of them")
    return frozenset(map(int, ids))
