"""Which tokens a rank holds, and the calls that attend them to another rank's. Works on numbers alone."""

from typing import NamedTuple

from warpwave.attn.problem import Options


class Piece(NamedTuple):
    """One call: some of a rank's queries against some of the keys that it holds at the time."""

    rows: slice
    keys: slice
    options: Options


class Zigzag(NamedTuple):
    """The tokens are cut into two chunks for each rank, and rank r holds the r'th from each end.

    Under a causal mask every rank then has the same work at every step. A rank's rows ascend in position.
    """

    ranks: int
    chunk: int  # tokens

    def starts(self, rank: int) -> tuple[int, int]:
        """The position of the first token of each of the rank's chunks."""
        return rank * self.chunk, (2 * self.ranks - 1 - rank) * self.chunk

    def pieces(self, rank: int, owner: int, options: Options) -> list[Piece]:
        """Calls that between them cover, once, each score that `rank`'s queries have with `owner`'s keys.

        With a rank's own keys, no call spans both chunks of queries.
        """
        options = options._replace(bottom_right=False)
        if options.left is not None or options.right or options.variant.slot("alibi") is not None:
            return self._by_distance(rank, owner, options)
        early, late, both = slice(0, self.chunk), slice(self.chunk, 2 * self.chunk), slice(0, 2 * self.chunk)
        causal = options.right == 0
        if owner == rank:
            return [
                Piece(early, early if causal else both, options),
                Piece(late, both, options._replace(q_offset=self.chunk)),
            ]
        rows, keys = (both, both) if not causal else (both, early) if owner < rank else (late, both)
        return [Piece(rows, keys, options._replace(right=None))]

    def _by_distance(self, rank: int, owner: int, options: Options) -> list[Piece]:
        """Distances jump between a rank's chunks, so each pair gets a call, cut down to what the window reaches."""
        chunk, pieces = self.chunk, []
        left, right = (2 * self.ranks * chunk if side is None else side for side in (options.left, options.right))
        for row, q_start in zip((0, chunk), self.starts(rank), strict=True):
            for key, kv_start in zip((0, chunk), self.starts(owner), strict=True):
                ahead = q_start - kv_start
                q_first, q_end = max(-ahead - right, 0), min(chunk - ahead + left, chunk)
                kv_first, kv_end = max(ahead - left, 0), min(chunk + ahead + right, chunk)
                if q_first < q_end:
                    placed = options._replace(q_offset=q_start + q_first, kv_offset=kv_start + kv_first)
                    pieces.append(Piece(slice(row + q_first, row + q_end), slice(key + kv_first, key + kv_end), placed))
        return pieces
