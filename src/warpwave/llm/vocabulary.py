"""A model's tokenizer, and the tokens that end a reply."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from warpwave.llm.sources import explained, folder_at
from warpwave.quant.formats.folder import Folder, typed

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SETTINGS = "tokenizer_config.json"
_FILES = (
    *_VOCABULARIES,
    _SETTINGS,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_SWITCHES = ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "model_max_length", "split_special_tokens")


class Vocabulary:
    """A model with no usable tokenizer still takes ids, so `fault` is raised only when text is met."""

    def __init__(self, tokenizer: Any, stop_tokens: frozenset[int] = frozenset(), fault: str = "") -> None:
        self._tokenizer, self._fault = tokenizer, fault or "the model has no tokenizer"
        self.stop_tokens = stop_tokens | _ids(getattr(tokenizer, "eos_token_id", None))

    @classmethod
    def of(cls, folder: Folder, config: Mapping[str, Any], given: Any = None) -> "Vocabulary":
        """`given` is a tokenizer, or where to find one, in place of the folder's."""
        generation = folder.read_json("generation_config.json") if "generation_config.json" in folder.names else {}
        stops = _ids(config.get("eos_token_id")) | _ids(generation.get("eos_token_id"))
        if isinstance(given, str | os.PathLike):
            return cls(_read(folder_at(given, "tokenizer"), config["model_type"]), stops)
        if given is not None and not hasattr(given, "apply_chat_template"):
            raise TypeError(f"tokenizer must be a folder, a Hub id or Transformers', not {type(given).__name__}")
        try:
            return cls(_read(folder, config["model_type"]) if given is None else given, stops)
        except ValueError as error:
            return cls(None, stops, f"{error}. Give another with tokenizer= or --tokenizer")

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ValueError(self._fault)
        return self._tokenizer

    def encode(self, text: str, opened: bool = True) -> list[int]:
        """If `opened`, with whatever token the model's texts start with."""
        tokenizer = self.tokenizer
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at character {error.start}; is it UTF-8?") from None
        ids = tokenizer(text, add_special_tokens=opened, verbose=False)["input_ids"]
        # Some checkpoints keep the setting that closed each text in training. And a text may bring its own start.
        if opened and ids[-1:] == [tokenizer.eos_token_id] and text and not text.endswith(tokenizer.eos_token):
            ids = ids[:-1]
        return ids[1:] if opened and ids[:2] == [tokenizer.bos_token_id] * 2 else ids

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _ids(given: Any) -> frozenset[int]:
    return frozenset(x for x in (given if isinstance(given, list) else [given]) if type(x) is int)


def _read(folder: Folder, family: str) -> Any:
    """Transformers reads plain UTF-8 alone, so it is given clean copies. None of them can hold code."""
    if folder.names.isdisjoint(_VOCABULARIES):
        raise ValueError(f"{folder.place} has no tokenizer: none of {', '.join(_VOCABULARIES)} is there")
    with tempfile.TemporaryDirectory() as scratch:
        for name in folder.names.intersection(_FILES):
            with explained(f"cannot read {folder.path(name)}"):
                Path(scratch, name).write_bytes(_cleaned(name, folder.fetch(name).read_bytes()))
        Path(scratch, "config.json").write_text(json.dumps({"model_type": family}))
        with explained(f"cannot load the tokenizer of {folder.place}"):
            tokenizer: Any = AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"the tokenizer of {folder.place} knows no text: some of its files are missing")
    tokenizer.name_or_path = folder.place
    return tokenizer


def _cleaned(name: str, data: bytes) -> bytes:
    if name.endswith(".model"):
        return data
    text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    if name == _SETTINGS:
        settings = json.loads(text)
        text = json.dumps({key: typed(value) if key in _SWITCHES else value for key, value in settings.items()})
    return text.encode()
