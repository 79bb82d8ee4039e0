"""PTX text as a list of instructions, with every name resolved to its scope."""

import itertools
import re
import struct
from typing import NamedTuple

from tests.emulator.faults import Unknown

_TOKEN = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|(\.loc [^\n]*)|([^;]+);)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_NAME = re.compile(r"[%\w$]+")
CARRY = "the carry"  # kept as one more register


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: tuple = ()  # of a copy by TMA, innermost first


def size_of(kind):
    """In bytes; 0 for a predicate."""
    if kind == "pred":
        return 0
    if kind in ("e4m3x2", "e5m2x2"):
        return 2
    return int(re.search(r"\d+", kind)[0]) // 8 * (2 if kind.endswith("x2") else 1)


def literal(text):
    """The bits of a number, or None for a name."""
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", text):
        return int(text.rstrip("U"), 0)
    if re.fullmatch(r"-?\d+\.\d*", text):
        return struct.unpack("I", struct.pack("f", float(text)))[0]
    return None


class Instruction:
    def __init__(self, listing, text, scopes, place):
        self.listing, self._scopes, self.place = listing, scopes, place
        self.text = " ".join(text.split())
        negated, guard, self.opcode, self._rest = re.match(r"(?:@(!?)(\S+) )?(\S+)(.*)", self.text).groups()
        self.guard, self.negated = guard and self.resolved(guard), bool(negated)
        self.written = []  # the registers that its decoder has asked to write

    def resolved(self, name):
        """A name declared inside braces gets the number of those as a suffix."""
        return next((f"{name}@{number}" for number, names in reversed(self._scopes) if name in names), name)

    def operands(self):
        """Each is a name, a number's text, a tuple of those, or an `Address`."""
        return [self._operand(text) for text in _OPERAND.findall(self._rest)]

    def _operand(self, text):
        if text[0] == "[":
            place, _, coordinates = text[1:-1].replace(" ", "").partition(",")
            base, _, offset = place.partition("+")
            return Address(self.resolved(base), int(offset or "0", 0), coordinates and self._operand(coordinates))
        if text[0] == "{" or "|" in text:
            return tuple(self.resolved(part.strip()) for part in re.split("[,|]", text.strip("{}")))
        return self.resolved(text)


class Listing:
    """A module of one kernel."""

    def __init__(self, text):
        text = re.sub(r"//[^\n]*", "", text).replace("\t", " ")
        head = re.search(r"\.entry (\w+)\(([^)]*)\)([^{]*)\{", text)
        self.name = head[1]
        self.parameters = [self._parameter(line) for line in head[2].split(",") if line.strip()]
        self.settings = {name: int(value) for name, value in re.findall(r"\.(\w+) (\d+)", head[3])}
        self.instructions, self.labels, self.tables, self._sizes = [], {}, {}, {}
        constants = re.findall(r"^\.global .*\.b8 (\S+)\[(\d+)\] = \{(.*)\}", text, re.M)
        self.constants = {name: bytes(map(int, xs.split(","))).ljust(int(n), b"\0") for name, n, xs in constants}
        self.locals, self.local_bytes = {}, 0  # the address of each array that a thread has to itself
        self._sizes[CARRY] = 4
        self._files = dict(re.findall(r'\.file +(\d+) "([^"]*)"', text))
        self._read_body(text, head.end())

    @staticmethod
    def _parameter(line):
        """(name, bytes)"""
        kind, name, count = re.search(r"\.([busf]\d+) .*?(\w+)(?:\[(\d+)\])?\s*$", line).groups()
        return name, size_of(kind) * int(count or 1)

    def _read_body(self, text, at):
        scopes, numbers, place, label = (), itertools.count(), "", None
        while True:
            token = _TOKEN.match(text, at)
            at, (brace, new_label, location, statement) = token.end(), token.groups()
            suffix, names = (f"@{scopes[-1][0]}", scopes[-1][1]) if scopes else ("", set())
            if brace == "{":
                scopes += ((next(numbers), set()),)
            elif brace and not scopes:
                return
            elif brace:
                scopes = scopes[:-1]
            elif new_label:
                names.add(new_label)
                label = new_label + suffix
                self.labels[label] = len(self.instructions)
            elif location:
                file, line = location.split()[1:3]
                place = f"{'/'.join(self._files.get(file, '').split('/')[-2:])}:{line}"
            elif statement.startswith(".reg"):
                kind, declared = re.match(r"\.reg *\.(\w+)\s+(.*)", statement, re.S).groups()
                for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", declared):
                    each = [f"{name}{n}" for n in range(int(count))] if count else [name]
                    names.update(each)
                    self._sizes |= dict.fromkeys((x + suffix for x in each), size_of(kind))
            elif array := re.fullmatch(r"\.local .*\.b8 +(\w+)\[(\d+)\]", statement):
                self.locals[array[1]] = self.local_bytes
                self.local_bytes += int(array[2])
            elif statement.startswith(".branchtargets"):
                self.tables[label] = _NAME.findall(statement)[1:]
            elif not statement.startswith(".pragma"):
                self.instructions.append(Instruction(self, statement, scopes, place))

    def is_register(self, name):
        return name in self._sizes

    def size(self, name):
        if name not in self._sizes:
            raise Unknown(f"no model of the operand {name}")
        return self._sizes[name]
