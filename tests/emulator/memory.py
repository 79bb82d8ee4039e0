"""The three memories: tensors, the LDS and scratch. Each checks bounds, and the LDS also finds missing barriers.

`load` and `store` take an address for each lane, (waves, lanes), and the lanes that are on. Data is a row of bytes for
each of those lanes.
"""

import functools

import numpy as np
import torch

from tests.emulator.faults import OutOfBounds, Race


class Array:
    """Gathers and scatters runs of elements that may start anywhere."""

    def __init__(self, elements):
        self.elements = elements
        self._runs = functools.cache(functools.partial(self._overlapping, elements))

    @staticmethod
    def _overlapping(x, size):
        return np.ndarray(max(len(x) - size + 1, 0), f"V{size * x.itemsize}", x, strides=(x.itemsize,))

    def get(self, starts, size):
        return self._runs(size)[starts].view(self.elements.dtype).reshape(-1, size)

    def set(self, starts, rows):
        runs = self._runs(rows.shape[1])
        runs[starts] = np.ascontiguousarray(rows).view(runs.dtype)[:, 0]


def _check(offsets, size, limit, name):
    if len(offsets) and (offsets.min() < 0 or offsets.max() + size > limit):
        worst = offsets.min() if offsets.min() < 0 else offsets.max()
        raise OutOfBounds(f"{size} bytes at offset {worst} of {name}, which has {limit}")


class Tensors:
    """Global memory. Each pointer gets addresses of its own, far from the others', even if they share storage."""

    _SLOT = 40  # bits of an address
    _MIDDLE = 2**39 - 256  # Low words start near overflow, so that a lost carry shows.

    def __init__(self):
        self._slots = [("a null pointer", 0, Array(np.empty(0, np.uint8)))]

    def add(self, name, tensor):
        """The address of a CPU tensor, of which the kernel may touch all from the first element to the last."""
        if tensor.data_ptr() == 0:
            return 0
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        first, size = (n * tensor.element_size() for n in (tensor.storage_offset(), extent if tensor.numel() else 0))
        storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        address = (len(self._slots) << self._SLOT) + self._MIDDLE + tensor.data_ptr() % 256
        self._slots.append((name, address, Array(storage[first : first + size])))
        return address

    def _places(self, addresses, size):
        """(which of the addresses, their array, their offsets) for each tensor that is touched."""
        if not len(addresses):
            return
        slots = addresses >> self._SLOT
        one = slots.min() == slots.max()
        for slot in slots[:1] if one else np.unique(slots):
            which = slice(None) if one else slots == slot
            if not 0 <= slot < len(self._slots):
                raise OutOfBounds(f"address {addresses[which][0]:#x} is in no tensor")
            name, base, array = self._slots[slot]
            offsets = addresses[which] - base
            _check(offsets, size, len(array.elements), name)
            yield which, array, offsets

    def get(self, addresses, size):
        rows = np.empty((len(addresses), size), np.uint8)
        for which, array, offsets in self._places(addresses, size):
            rows[which] = array.get(offsets, size)
        return rows

    def set(self, addresses, rows):
        for which, array, offsets in self._places(addresses, rows.shape[1]):
            array.set(offsets, rows[which])

    def load(self, addresses, on, size):
        return self.get(addresses[on], size)

    def store(self, addresses, on, rows):
        self.set(addresses[on], rows)


class Scratch:
    """Each lane's private memory, to which registers spill."""

    def __init__(self, shape, size):
        self._size = size
        self._bases = np.arange(np.prod(shape)).reshape(shape) * size
        self._bytes = Array(np.full(self._bases.size * size, 0xFF, np.uint8))

    def _starts(self, addresses, on, size):
        offsets = addresses[on]
        _check(offsets, size, self._size, "scratch memory")
        return offsets + self._bases[on]

    def load(self, addresses, on, size):
        return self._bytes.get(self._starts(addresses, on, size), size)

    def store(self, addresses, on, rows):
        self._bytes.set(self._starts(addresses, on, rows.shape[1]), rows)


class Lds:
    """The shared memory of each workgroup.

    Beside each byte lie the sets of waves that have read and written it since the group's last barrier. A race is found
    from those, so it does not matter in which order the waves happen to run. Several waves may write the same value to
    a byte, as Triton has them do when they hold copies of a tile.
    """

    def __init__(self, groups, waves_per_group, size):
        self._size, self._groups = size, groups
        wave = np.arange(groups * waves_per_group)[:, None]
        sets = np.min_scalar_type(2**waves_per_group - 1)
        self._group, self._bit = wave // waves_per_group, (1 << wave % waves_per_group).astype(sets)
        self._bytes = Array(np.full(groups * size, 0xFF, np.uint8))
        self._readers, self._writers = (Array(np.zeros(groups * size, sets)) for _ in range(2))
        self._written = np.zeros(groups, bool)
        # Most reads are followed by a barrier before any write, so they are only listed until a write comes.
        self._reads = []

    def _starts(self, addresses, on, size):
        _check(addresses[on], size, self._size, "the LDS")
        return (addresses + self._group * self._size)[on]

    def _bits(self, on):
        return np.broadcast_to(self._bit, on.shape)[on][:, None]

    def _groups_in(self, on):
        return on.reshape(self._groups, -1).any(1)

    def _refuse(self, racing, starts, bits, others, does, did):
        if racing.any():
            lane, byte = np.argwhere(racing)[0]
            wave, other = (int(x).bit_length() - 1 for x in (bits[lane, 0], others[lane, byte] & ~bits[lane, 0]))
            at = (starts[lane] + byte) % self._size
            raise Race(f"wave {wave} {does} byte {at} of the LDS, which wave {other} {did}, with no barrier between")

    @staticmethod
    def _join(sets, starts, bits, size):
        while len(starts):  # Where lanes share a byte only one assignment holds, so the others try again.
            sets.set(starts, sets.get(starts, size) | bits)
            missing = sets.get(starts, size) & bits == 0
            if not missing.any():
                return
            again = missing.any(1)
            starts, bits = starts[again], bits[again]

    def load(self, addresses, on, size):
        starts, groups = self._starts(addresses, on, size), self._groups_in(on)
        if (self._written & groups).any():
            bits, writers = self._bits(on), self._writers.get(starts, size)
            self._refuse((writers != 0) & (writers & bits == 0), starts, bits, writers, "reads", "wrote")
        self._reads.append((groups, starts, on, size))
        return self._bytes.get(starts, size)

    def _note_reads(self, writing):
        for groups, starts, on, size in self._reads:
            if (due := groups & writing).any():
                which = due[starts // self._size]
                self._join(self._readers, starts[which], self._bits(on)[which], size)
                groups &= ~writing

    def store(self, addresses, on, rows):
        size, groups = rows.shape[1], self._groups_in(on)
        starts, bits = self._starts(addresses, on, size), self._bits(on)
        self._note_reads(groups)
        self._written |= groups
        readers, writers = self._readers.get(starts, size), self._writers.get(starts, size)
        changes = self._bytes.get(starts, size) != rows
        self._refuse((readers & ~bits != 0) & (changes | (writers == 0)), starts, bits, readers, "writes", "read")
        self._bytes.set(starts, rows)
        self._join(self._writers, starts, bits, size)
        # The second term finds the waves of this very instruction that disagree.
        writers_now, lost = self._writers.get(starts, size), self._bytes.get(starts, size) != rows
        racing = changes & (writers & ~bits != 0) | lost & (writers_now & ~bits != 0)
        self._refuse(racing, starts, bits, writers_now, "writes", "wrote")

    def barrier(self, groups):
        """All the waves of these groups have met."""
        for sets in (self._readers, self._writers):
            sets.elements.reshape(self._groups, -1)[groups & self._written] = 0
        self._written &= ~groups
        self._reads = [(left, *rest) for reading, *rest in self._reads if (left := reading & ~groups).any()]
