"""Which tiles to try next: those one step from the fastest so far."""

from collections.abc import Iterator

from warpwave.attn import tuned
from warpwave.attn.tuning import Tiles
from warpwave.runtime.target import Target

BEAM = 3
"""Going on from the runners-up too gets past a step that only pays with the next."""

_LADDERS = ("block_q", "block_kv", "warps", "stages")
_PAIRS = (("block_q", "warps", 1), ("block_kv", "warps", 1), ("block_q", "block_kv", -1), ("block_q", "block_kv", 1),
          ("block_q", "stages", -1), ("block_kv", "stages", -1))  # fmt: skip


class Frontier:
    """The search of one pass."""

    def __init__(self, name: str, shipped: Tiles, dim: int, target: Target) -> None:
        self._where = (name, dim, target)
        # A table's row serves smaller head dims too, where a chunk may be wider than the head and so does nothing.
        fields = tuned.fields_of(shipped).items()
        start = Tiles(**{x: value for x, value in fields if x in _LADDERS or value in tuned.choices(x, *self._where)})
        self._offered = {start}
        self.times = {start: 1.0}  # of those found right, as a share of the shipped tiles' time

    def take(self) -> Tiles | None:
        """Tiles that were not offered before; None if there are none until more times come in."""
        for centre in sorted(self.times, key=self.times.__getitem__)[:BEAM]:
            for tiles in self._neighbours(centre):
                if tiles not in self._offered and not tuned.absurd(tiles, *self._where):
                    self._offered.add(tiles)
                    return tiles
        return None

    def leaders(self, count: int) -> list[Tiles]:
        """The fastest of those that beat the shipped tiles."""
        return sorted((tiles for tiles, time in self.times.items() if time < 1), key=self.times.__getitem__)[:count]

    def _neighbours(self, centre: Tiles) -> Iterator[Tiles]:
        for field in tuned.fields_of(centre):
            if field in _LADDERS:
                yield from (self._stepped(centre, field, way) for way in (1, -1))
            else:
                yield from (centre._replace(**{field: value}) for value in tuned.choices(field, *self._where))
        for first, second, sign in _PAIRS:
            yield from (self._stepped(self._stepped(centre, first, way), second, way * sign) for way in (1, -1))

    def _stepped(self, tiles: Tiles, field: str, way: int) -> Tiles:
        now = getattr(tiles, field)
        beyond = (value for value in tuned.choices(field, *self._where)[::way] if (value - now) * way > 0)
        return tiles._replace(**{field: next(beyond, now)})


def bare(tiles: Tiles) -> Tiles:
    """With only the fields that are tuned, so that tiles that make the same kernel are equal."""
    return Tiles(**tuned.fields_of(tiles))
