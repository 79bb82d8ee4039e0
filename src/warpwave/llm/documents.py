"""Reading training text from a file, however it was saved."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # Files joined with `cat` have byte-order marks in the middle.
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_DECODER = json.JSONDecoder(strict=False)  # Allows a literal tab inside a string.


def read_documents(path: str | os.PathLike[str]) -> list[str]:
    """The documents in a file: one for plain text, and one a record for JSONL or a JSON array.

    A record is a string or an object with a "text" field. Blank documents are left out, and line ends become "\\n".
    Raises ValueError, with the line's number, for a file that cannot be decoded or parsed or that holds no text.
    """
    path = Path(path)
    text = _unix_lines(_decode(path.read_bytes(), path))
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        documents = [_text_of(record, f"{path}, line {line}") for line, record in _records(text, path)]
    else:
        documents = [text.strip("\n")]
    documents = [document for document in documents if document.strip()]
    if not documents:
        raise ValueError(f"{path} is empty: it has no text")
    return documents


def _decode(data: bytes, path: Path) -> str:
    encoding = json.detect_encoding(data)  # Tells UTF-8, 16 and 32 apart, with or without a byte-order mark.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{path}, line {line}: cannot decode byte 0x{error.object[error.start]:02x} as {error.encoding.upper()}; "
            "the data must be text or JSONL, saved as UTF-8"
        ) from None
    # Almost any bytes are valid UTF-16, so decoding alone does not show that this is text.
    sample = text[:4096]
    unreadable = sum(unicodedata.category(char) in ("Cc", "Cn", "Co") and not char.isspace() for char in sample)
    if "\0" in text or unreadable > len(sample) / 10:
        raise ValueError(f"cannot decode {path}: it holds binary data; the data must be text or JSONL, saved as UTF-8")
    return text


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level JSON value, or each item of a top-level array, with the line on which it starts."""
    line, counted, position, in_array = 1, 0, 0, False
    while (gap := _BETWEEN_RECORDS.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if text[position] == ("]" if in_array else "["):
            in_array, position = not in_array, position + 1
            continue
        try:
            record, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            reason = error.msg.removesuffix(" at").removesuffix(" starting") if hasattr(error, "msg") else error
            raise ValueError(f"{path}, line {line}: not valid JSON ({reason})") from None
        yield line, record
    if in_array:
        raise ValueError(f"{path}, line {line}: the file ends before its JSON array is closed")


def _text_of(record: Any, where: str) -> str:
    text = record
    if isinstance(record, dict):
        key = "text" if "text" in record else next((key for key in record if key.strip().lower() == "text"), None)
        if key is None:
            raise ValueError(f'{where}: the record has no "text" field, only {json.dumps(list(record))[:200]}')
        text = record[key]
    if not isinstance(text, str):
        raise ValueError(f"{where}: the text must be a string, got {json.dumps(text)[:40]}")
    if half := _SURROGATE.search(text):
        raise ValueError(f"{where}: the text has half of a surrogate pair, {json.dumps(half.group())}")
    return _unix_lines(text)
