"""Having Transformers read a checkpoint's tokenizer, however its files were saved and whichever version wrote them."""

import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from warpwave.llm.sources import explained
from warpwave.quant.formats.folder import Folder, typed

_WHOLE, _SENTENCEPIECE, _SETTINGS = "tokenizer.json", "tokenizer.model", "tokenizer_config.json"
# These do not say how they are to be read, so the class may be named in the model's config.
_BARE = ("vocab.txt", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model")
# The best first, with what each needs.
VOCABULARIES = {_WHOLE: (), _SENTENCEPIECE: (), "vocab.json": ("merges.txt",), **dict.fromkeys(_BARE, ())}
_SMALL = (_SETTINGS, "special_tokens_map.json", "added_tokens.json")
_COMPANIONS = ("emoji.json", "bpe.codes")  # of some families' vocab.txt
_TEMPLATE = "chat_template.jinja"
_SWITCHES = (
    *("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "split_special_tokens"),
    *("clean_up_tokenization_spaces", "lstrip", "rstrip", "normalized", "single_word", "special"),
)


def read(folder: Folder, family: str) -> Any:
    """Transformers reads plain UTF-8 alone, so it is given clean copies. None of them can hold code."""
    chief = next((name for name in VOCABULARIES if name in folder.names), None)
    if chief is None:
        raise ValueError(f"{folder.place} has no tokenizer: none of {', '.join(VOCABULARIES)} is there")
    if missing := set(VOCABULARIES[chief]) - folder.names:
        raise ValueError(f"{folder.path(min(missing))} is missing, and {chief} is of no use without it")
    files: dict[str, Any] = {}
    for name in folder.names.intersection([chief, *VOCABULARIES[chief], *_SMALL, *_COMPANIONS, _TEMPLATE]):
        with explained(f"cannot read {folder.path(name)}"):
            files[name] = _content(name, folder.fetch(name).read_bytes())
    files[_SETTINGS] = _corrected(files.get(_SETTINGS, {}), chief, files[chief])
    # With no version here, every large vocabulary gets a warning that is meant for one of Mistral's.
    files["config.json"] = {"model_type": "llama" if chief == _SENTENCEPIECE else family, "transformers_version": "5.0"}
    if chief in _BARE and "config.json" in folder.names:
        files["config.json"]["tokenizer_class"] = folder.read_json("config.json").get("tokenizer_class")
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        with explained(f"cannot load the tokenizer of {folder.place}"):
            tokenizer: Any = AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
            tokenizer("a")  # Some settings fail only in use.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"the tokenizer of {folder.place} knows no text: some of its files are missing")
    tokenizer.name_or_path = folder.place
    return tokenizer


def _content(name: str, data: bytes) -> bytes | dict[str, Any]:
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    if name.endswith(".model"):
        _check_sentencepiece(data)
        return data
    text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    if not name.endswith(".json"):
        return text.encode()
    content = json.loads(text, object_hook=_tidied if name in _SMALL else None)
    if not isinstance(content, dict):
        raise ValueError("it must hold a JSON object")
    return content


def _tidied(entries: dict[str, Any]) -> dict[str, Any]:
    """The first conversions of Llama name their special tokens "", which sends Transformers into a recursion."""
    kept = {key: x for key, x in entries.items() if not (key.endswith("_token") and _text_of(x) == "")}
    return {key: typed(value) if key in _SWITCHES else value for key, value in kept.items()}


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _corrected(settings: dict[str, Any], chief: str, vocabulary: Any) -> dict[str, Any]:
    """The class that Transformers would choose may split text otherwise than the model was taught."""
    settings = {key: value for key, value in settings.items() if key != "model_max_length"}  # The context is the limit.
    if chief == _SENTENCEPIECE:  # The generic class leaves out the start token and the space before the first word.
        return {"add_bos_token": True} | settings | {"tokenizer_class": "LlamaTokenizer"}
    byte_level = chief == _WHOLE and '"ByteLevel"' in json.dumps(vocabulary.get("decoder"))
    if byte_level and str(settings.get("tokenizer_class")).lower().startswith("llamatokenizer"):  # It drops spaces.
        return settings | {"tokenizer_class": "TokenizersBackend"}
    return settings


def _check_sentencepiece(data: bytes) -> None:
    """Whatever is wrong, Transformers goes on to try another format, and reports only that one's failure."""
    try:
        sentencepiece, _ = map(importlib.import_module, ("sentencepiece", "google.protobuf"))
    except ImportError:
        raise ValueError("with no tokenizer.json beside it, it needs `pip install sentencepiece protobuf`") from None
    try:
        sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(data)
    except RuntimeError:
        raise ValueError("it is not a whole SentencePiece model") from None
