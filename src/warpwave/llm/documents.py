"""Reading text, or records of JSON, from a file of any size, however it was saved."""

import codecs
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

_BLOCK = 1 << 18  # bytes read at a time
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # Files joined with `cat` have byte-order marks in the middle.
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_DECODER = json.JSONDecoder(strict=False)  # Allows a literal tab inside a string.
_LONGEST_WORD = 16  # of JSON, such as -Infinity or a pair of \u escapes
_SLIPS = {
    **dict.fromkeys(("//", "/*", "#"), "a comment, which JSON does not allow"),
    **dict.fromkeys("'\u201c\u201d", "a string must be in straight double quotes"),
    "```": "a Markdown fence; delete its line",
}
_SAVED_AS = "the data must be text or JSONL, saved as UTF-8"


def read_documents(path: str | os.PathLike[str]) -> list[str]:
    """The documents in a file: one for plain text, and one a record for JSONL or a JSON array.

    A record is a string or an object with a "text" field. Blank documents are left out, and line ends become "\\n".
    Raises ValueError, with the line's number, for a file that cannot be decoded or parsed or that holds no text.
    """
    path = Path(path)
    with path.open("rb") as file:
        is_json, pieces = stream(file, path)
        if is_json:
            documents = [_text_of(record, f"{path}, line {line}") for line, record in records(pieces, path)]
        else:
            documents = ["".join(pieces)]
    documents = [document for document in documents if document.strip()]
    if not documents:
        raise ValueError(f"{path} is empty: it has no text")
    return documents


def stream(file: BinaryIO, path: Path) -> tuple[bool, Iterator[str]]:
    """Whether the file is JSON, and its text in pieces. Plain text comes without the line ends at its two ends."""
    pieces, head = _with_unix_lines(_decoded(file, path)), ""
    while len(head.lstrip()) < 4096 and (piece := next(pieces, None)) is not None:
        head += piece
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(head):
        return True, itertools.chain([head], pieces)
    return False, _carrying("\n", itertools.chain([head.lstrip("\n")], pieces)) if head.strip() else iter(())


def records(pieces: Iterator[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level JSON value, or each item of a top-level array, with the line on which it starts."""
    text, position, ended = "", 0, False
    line, last_line, in_array = 1, 1, False  # `line` is that of `position`.
    while True:
        gap = _BETWEEN_RECORDS.match(text, position)
        assert gap is not None
        line, position = line + gap.group().count("\n"), gap.end()
        if position < len(text):
            last_line = line
            if text[position] == ("]" if in_array else "["):
                in_array, position = not in_array, position + 1
                continue
            if found := _value(text, position, ended, f"{path}, line {line}"):
                yield line, found[0]
                line, position = line + text.count("\n", position, found[1]), found[1]
                continue
        elif ended:
            break
        # Doubling what is held keeps the time for a long record linear.
        more = list(itertools.islice(pieces, (len(text) - position) // _BLOCK + 1))
        text, position, ended = "".join([text[position:], *more]), 0, not more
    if in_array:
        raise ValueError(f"{path}, line {last_line}: the file ends before its JSON array is closed")


def checked_text(text: Any, what: str) -> str:
    """A string from a record, with its line ends as "\\n". An error starts with `what`."""
    if not isinstance(text, str):
        raise ValueError(f"{what} must be a string, got {json.dumps(text, default=repr)[:40]}")
    if half := _SURROGATE.search(text):
        raise ValueError(f"{what} has half of a surrogate pair, {json.dumps(half.group())}")
    return _unix_lines(text)


def _value(text: str, position: int, ended: bool, where: str) -> tuple[Any, int] | None:
    """The JSON value at `position` and its end, or None if text that is not yet read could change the answer."""
    settled = len(text) if ended else len(text) - _LONGEST_WORD
    try:
        record, end = _DECODER.raw_decode(text, position)
    except json.JSONDecodeError as error:
        if not ended and (error.pos > settled or error.msg.startswith("Unterminated string")):
            return None
        raise ValueError(f"{where}: not valid JSON ({_reason(error)})") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where}: not valid JSON ({error})") from None
    return (record, end) if end <= settled else None


def _reason(error: json.JSONDecodeError) -> str:
    """Python says what it expected. For the usual slips, say what was there."""
    before, found = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 3]
    if before.endswith(",") and found.startswith(("}", "]")):
        return f"a trailing comma before {found[0]}"
    usual = error.msg.removesuffix(" at").removesuffix(" starting")
    return next((slip for start, slip in _SLIPS.items() if found.startswith(start)), usual)


def _decoded(file: BinaryIO, path: Path) -> Iterator[str]:
    data = file.read(max(_BLOCK, 4))
    # This tells UTF-8, 16 and 32 apart, with or without a byte-order mark.
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
    line, first = 1, True
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            byte = f"byte 0x{error.object[error.start]:02x} as {error.encoding.upper()}"
            raise ValueError(f"{path}, line {line}: cannot decode {byte}; {_SAVED_AS}") from None
        # Almost any bytes are valid UTF-16, so decoding alone does not show that this is text.
        sample = text[:4096] if first else ""
        unreadable = sum(unicodedata.category(char) in ("Cc", "Cn", "Co") and not char.isspace() for char in sample)
        if "\0" in text or unreadable > len(sample) / 10:
            line += text.count("\n", 0, max(text.find("\0"), 0))
            raise ValueError(f"cannot decode {path}: it holds binary data at line {line}; {_SAVED_AS}")
        if not data:
            return
        yield text
        data, line, first = file.read(_BLOCK), line + text.count("\n"), False


def _carrying(char: str, pieces: Iterable[str]) -> Iterator[str]:
    """The same text, with any run of `char` that ends a piece moved to the next, and left out at the very end."""
    carried = ""
    for piece in pieces:
        piece = carried + piece
        kept = piece.rstrip(char)
        carried = piece[len(kept) :]
        yield kept


def _with_unix_lines(pieces: Iterable[str]) -> Iterator[str]:
    return map(_unix_lines, _carrying("\r", pieces))


def _unix_lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text


def _text_of(record: Any, where: str) -> str:
    text = record
    if isinstance(record, dict):
        key = "text" if "text" in record else next((key for key in record if key.strip().lower() == "text"), None)
        if key is None:
            raise ValueError(f'{where}: the record has no "text" field, only {json.dumps(list(record))[:200]}')
        text = record[key]
    return checked_text(text, f"{where}: the text")
