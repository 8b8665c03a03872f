"""The stack machine that follows a pickle's opcodes, and records what they would build."""

import codecs
import struct
import sys
import warnings
from itertools import repeat
from typing import Any

from workbench.core import limits
from workbench.core.errors import FormatError
from workbench.core.sources import ByteSource
from workbench.formats.pickles.objects import Call, Global, Pairs, Persistent, Skipped, old_text
from workbench.formats.unknown import JOBLIB

_LONGEST_INTEGER = 512  # bytes; Python refuses to print one of about 1,800
_LONGEST_INLINE = 300  # bytes that one opcode of the main loop can take without a check
_LEAST_SKIPPED = 512  # bytes; shorter values are kept with the rest of the pickle
_LEAST_READ, _MOST_READ = 4 << 10, 1 << 20
_U32 = struct.Struct("<I").unpack_from
_NUMBERS = {ord("J"): struct.Struct("<i"), ord("M"): struct.Struct("<H"), ord("G"): struct.Struct(">d")}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _integer(data: bytes) -> int | str:
    if len(data) > _LONGEST_INTEGER:
        return f"<an integer of {len(data):,} bytes>"
    return int.from_bytes(data, "little", signed=True)


# Opcodes that a length and that many bytes follow: the width of the length, and what the bytes become.
_SIZED = {
    ord("X"): (4, _text),
    0x8D: (8, _text),
    ord("U"): (1, old_text),
    ord("T"): (4, old_text),
    ord("C"): (1, bytes),
    ord("B"): (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytes),
    0x8A: (1, _integer),
    0x8B: (4, _integer),
}


class Machine:
    def __init__(self, data: bytes, start: int, where: str) -> None:
        self.data, self.at, self.where = data, start, where
        self.base, self.end = 0, len(data)  # where `data` starts in the file, and where the pickle must have ended
        self.refill_at = len(data)  # past here, `data` may not hold a whole opcode
        self.skipped = 0
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: list[Any] = []
        self.names: dict[str, None] = {}
        self.references: list[Persistent] = []

    @property
    def position(self) -> int:
        return self.base + self.at

    def _fill(self, length: int) -> None:
        """Have `length` bytes from `at` on in `data`, or all that are left."""

    def _payload(self, length: int, convert: Any) -> Any:
        return convert(self._take(length))

    def run(self, most_steps: int) -> bool:
        """Whether the pickle ended in time. The opcodes that each tensor takes are inline, the commonest first."""
        data, at, stack, marks, memo = self.data, self.at, self.stack, self.marks, self.memo
        refill_at = self.refill_at
        try:
            for _ in repeat(None, most_steps):
                if at > refill_at:
                    self.at = at
                    self._fill(_LONGEST_INLINE)
                    data, at, refill_at = self.data, self.at, self.refill_at
                code = data[at]
                if code == 0x72 and _U32(data, at + 1)[0] == len(memo):  # LONG_BINPUT, which follows most opcodes
                    memo.append(stack[-1])
                    at += 5
                    code = data[at]
                at += 1
                if code == 0x68:  # BINGET
                    stack.append(memo[data[at]])
                    at += 1
                elif code == 0x4B:  # BININT1
                    stack.append(data[at])
                    at += 1
                elif code == 0x94:  # MEMOIZE
                    memo.append(stack[-1])
                elif code == 0x28:  # MARK
                    marks.append(len(stack))
                elif code == 0x74:  # TUPLE
                    mark = marks.pop()
                    stack[mark:] = (tuple(stack[mark:]),)
                elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                    args = stack.pop()
                    stack[-1] = Call(stack[-1], args)
                elif code == 0x58 and (stop := at + 4 + _U32(data, at)[0]) <= refill_at:  # BINUNICODE
                    start, at = at + 4, stop
                    stack.append(data[start:at].decode("utf-8", "surrogatepass"))
                elif code in _CONSTANTS:
                    stack.append(_CONSTANTS[code])
                elif code == 0x86:  # TUPLE2
                    last = stack.pop()
                    stack[-1] = (stack[-1], last)
                elif code == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif code == 0x51:  # BINPERSID
                    stack[-1] = Persistent(stack[-1])
                    self.references.append(stack[-1])
                elif code == 0x6A:  # LONG_BINGET
                    stack.append(memo[_U32(data, at)[0]])
                    at += 4
                elif code == 0x62:  # BUILD
                    state = stack.pop()
                    if type(stack[-1]) is not Call:
                        raise TypeError("state is given to something that is not an object")
                    stack[-1].state = state
                elif code == 0x7D:  # EMPTY_DICT
                    stack.append(Pairs())
                elif code == 0x75:  # SETITEMS
                    self._put(self._pop_to_mark(), as_pairs=True)
                elif code == 0x71:  # BINPUT
                    if data[at] == len(memo):
                        memo.append(stack[-1])
                    else:
                        self._remember(data[at])
                    at += 1
                elif code == 0x8C:  # SHORT_BINUNICODE
                    start = at + 1
                    at = start + data[at]
                    stack.append(data[start:at].decode("utf-8", "surrogatepass"))
                elif code in _NUMBERS:
                    number = _NUMBERS[code]
                    stack.append(number.unpack_from(data, at)[0])
                    at += number.size
                elif code == 0x2E:  # STOP
                    return True
                else:
                    self.at = at
                    try:
                        self._step(code)
                    finally:
                        data, at, refill_at = self.data, self.at, self.refill_at
            return False
        finally:
            self.at = at

    def _remember(self, index: int) -> None:
        """Picklers number their memo in order, though some leave gaps."""
        if not 0 <= index <= self.base - self.skipped + len(self.data) + 255:
            raise ValueError(f"memo index {index:,} is out of order")
        self.memo += [None] * (index + 1 - len(self.memo))
        self.memo[index] = self.stack[-1]

    def _take(self, length: int) -> bytes:
        if self.at + length > len(self.data):
            self._fill(length)
        self.at += length
        if self.at > len(self.data):
            raise ValueError("a length passes the end")
        return self.data[self.at - length : self.at]

    def _unsigned(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _line(self) -> bytes:
        while (end := self.data.find(b"\n", self.at)) < 0 and self.base + len(self.data) < self.end:
            self._fill(min(2 * (len(self.data) - self.at) + 1, self.end - self.position))
        return self._take((len(self.data) if end < 0 else end) + 1 - self.at)[:-1]

    def _pop_to_mark(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def _global(self, module: Any, name: Any) -> Global:
        if type(module) is not str or type(name) is not str:
            raise TypeError("a name is not text")
        path = f"{module[:200]}.{name[:200]}"
        if path.endswith("ArrayWrapper") and "joblib.numpy_pickle" in path:  # raw values interrupt the opcodes
            raise FormatError(f"{self.where} is {JOBLIB}.")
        self.names[path] = None
        return Global(path)

    def _put(self, items: list[Any], as_pairs: bool) -> None:
        target = self.stack[-1]
        if type(target) is Call:
            target.pairs, target.items = target.pairs or Pairs(), target.items or []
            target = target.pairs if as_pairs else target.items
        if type(target) is not (Pairs if as_pairs else list) or (as_pairs and len(items) % 2):
            raise TypeError("items are put into something that cannot hold them")
        target.extend(items)

    def _step(self, code: int) -> None:
        stack, push, pop = self.stack, self.stack.append, self.stack.pop
        if code in _SIZED:
            width, convert = _SIZED[code]
            push(self._payload(self._unsigned(width), convert))
            return
        match chr(code):
            case "\x87":  # TUPLE3
                push((pop(-3), pop(-2), pop()))
            case "]" | "\x8f":  # EMPTY_LIST, EMPTY_SET
                push([])
            case "e" | "\x90":  # APPENDS, ADDITEMS
                self._put(self._pop_to_mark(), as_pairs=False)
            case "s":  # SETITEM
                self._put([pop(-2), pop()], as_pairs=True)
            case "a":  # APPEND
                self._put([pop()], as_pairs=False)
            case "c":  # GLOBAL
                push(self._global(_text(self._line()), _text(self._line())))
            case "\x93":  # STACK_GLOBAL
                push(self._global(pop(-2), pop()))
            case "\x92":  # NEWOBJ_EX
                push(Call(pop(-3), (pop(-2), pop())))
            case "i":  # INST
                push(Call(self._global(_text(self._line()), _text(self._line())), tuple(self._pop_to_mark())))
            case "o":  # OBJ
                function, *args = self._pop_to_mark()
                push(Call(function, tuple(args)))
            case "l" | "\x91":  # LIST, FROZENSET
                push(self._pop_to_mark())
            case "d":  # DICT
                items = self._pop_to_mark()
                push(Pairs())
                self._put(items, as_pairs=True)
            case "\x80" | "\x95":  # PROTO, FRAME
                self._take(1 if code == 0x80 else 8)
            case "0":  # POP, which takes a mark if one is on top
                if self.marks and self.marks[-1] == len(stack):
                    self.marks.pop()
                else:
                    pop()
            case "1":  # POP_MARK
                self._pop_to_mark()
            case "2":  # DUP
                push(stack[-1])
            case "I" | "L":
                line = self._line()
                push({b"00": False, b"01": True}[line] if line in (b"00", b"01") else int(line.rstrip(b"L")))
            case "F":
                push(float(self._line()))
            case "S":  # a Python 2 string, as a quoted literal
                with warnings.catch_warnings(action="ignore"):  # of bad escapes in damaged text
                    push(old_text(codecs.escape_decode(self._line()[1:-1])[0]))  # type: ignore[arg-type]
            case "V":
                push(self._line().decode("raw-unicode-escape"))
            case "r":  # LONG_BINPUT
                self._remember(self._unsigned(4))
            case "p":  # PUT
                self._remember(int(self._line()))
            case "g":  # GET
                push(self.memo[int(self._line())])
            case _:
                raise ValueError(f"opcode {code:#04x} is not one that checkpoints use")


class LazyMachine(Machine):
    """It holds a window of the file, and steps over long runs of bytes."""

    def __init__(self, source: ByteSource, start: int, end: int, where: str) -> None:
        super().__init__(b"", 0, where)
        self.source, self.start, self.base, self.end, self.refill_at = source, start, start, end, -1
        self._ahead = _LEAST_READ

    def _fill(self, length: int) -> None:
        position = self.position
        if length > max(self.end - position, _LONGEST_INLINE):
            return  # the caller finds that it passes the end
        held = position - self.start - self.skipped + length
        limits.enforce(held, limits.PICKLE_BYTES, "or more bytes of pickled text and structure", self.where)
        kept = self.data[self.at :]
        wanted = min(max(length, self._ahead), self.end - position) - len(kept)
        self.data = kept + self.source.read(position + len(kept), max(0, wanted))
        self.base, self.at, self._ahead = position, 0, min(2 * self._ahead, _MOST_READ)
        self.refill_at = len(self.data) - _LONGEST_INLINE if position + len(self.data) < self.end else sys.maxsize

    def _payload(self, length: int, convert: Any) -> Any:
        if length < _LEAST_SKIPPED or convert not in (bytes, old_text) or self.position + length > self.end:
            return super()._payload(length, convert)
        value = Skipped(self.source, self.position, length, convert is old_text)
        self.at, self.skipped = self.at + length, self.skipped + length
        if self.at > len(self.data):
            self.data, self.base, self.at, self.refill_at, self._ahead = b"", self.position, 0, -1, _LEAST_READ
        return value
