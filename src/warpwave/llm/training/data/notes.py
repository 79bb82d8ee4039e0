"""What was done to the data that its owner should know, counted as it happens and said once."""

from collections import Counter


class Notes:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, what: str, place: str) -> None:
        self._counts[what] += 1
        self._first.setdefault(what, place)

    def lines(self) -> list[str]:
        return [
            f"{what}: {count:,}, {'first ' * (count > 1)}at {self._first[what]}" for what, count in self._counts.items()
        ]
