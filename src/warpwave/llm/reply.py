"""From tokens to text as they come, never giving out part of a character or of a stop string."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"
_MOST_CONTEXT = 32  # tokens


class Reply:
    """A token is decoded behind those before it, since tokenizers drop a space at the start of a text."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        tails = (list(prompt[-count:]) for count in range(1, _MOST_CONTEXT))
        whole = (tail for tail in tails if (text := decode(tail)) and _UNFINISHED not in text)
        self._context = next(whole, list(prompt[-_MOST_CONTEXT:]))
        self._pending: list[int] = []
        self._held = ""  # It may be the start of a stop string.
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._pending.append(token)
        text = self._decoded()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._context, self._pending = self._pending, []
        text = self._cut(self._held + text)
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        certain = len(text) if self.stopped else next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What was held back, but for a character that the last token left unfinished."""
        return "" if self.stopped else self._cut(self._held + self._decoded().rstrip(_UNFINISHED))

    def _decoded(self) -> str:
        before, whole = self._decode(self._context), self._decode(self._context + self._pending)
        # One bad byte spoils, for some tokenizers, the good ones beside it.
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)

    def _cut(self, text: str) -> str:
        places = [place for stop in self._stops if (place := text.find(stop)) >= 0]
        self.stopped = bool(places)
        return text[: min(places, default=len(text))]
