"""Writing the rows of a table as a repeated message."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from sensorloop.columns import Table
from sensorloop.kernel import inlined, kernel

ABSENT = -1
"""For an unsigned number or an enum, as NaN is for a double: the field is left out."""

# The steps that write a row. They run from its end to its start, so that each length is known.
_DOUBLE, _SIGNED, _UNSIGNED, _COPY, _COPY_ALL, _END, _START, _TRIPLE = range(8)
_VARINT_BYTES = 10
_MOST_BYTES_A_STEP = 33

Tree = dict[str, "Tree | int"]


class Writer:
    """Writes each row as the field `rows` of `message`, or as the whole if that is empty.

    `fields` ties paths within a row's message to columns. A path passes through a repeated field
    as `name:0`, `name:1` and so on. A message with no field is left out, and the bytes are those
    that the protobuf library would write.
    """

    def __init__(
        self,
        message: type[Message],
        rows: str,
        row_type: np.dtype[np.void],
        fields: Mapping[str, str],
    ) -> None:
        columns = list(row_type.names or ())
        self._width = len(columns)
        tree: Any = {}
        for path, column in fields.items():
            *parents, leaf = filter(None, (rows, *path.split(".")))
            branch = tree
            for name in parents:
                branch = branch.setdefault(name, {})
            branch[leaf] = columns.index(column)
        self._steps = np.array(list(_steps(message.DESCRIPTOR, tree))[::-1], np.int64)

    def write(self, table: Table, source: bytes = b"") -> NDArray[np.uint8]:
        """The serialized rows. Spans refer to `source`."""
        return self.write_with_offsets(table, source)[0]

    def write_with_offsets(
        self, table: Table, source: bytes = b""
    ) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """Also where each row starts, and where the last one ends."""
        return _write(np.ndarray((len(table), self._width), np.int64, table), self._steps, source)


def _steps(descriptor: Any, tree: Tree) -> Iterator[tuple[int, int, int]]:
    """Each step's action, column and tag, in the order of the bytes."""
    fields = {key: descriptor.fields_by_name[key.partition(":")[0]] for key in tree}
    for key in sorted(tree, key=lambda key: (fields[key].number, key)):
        field, content = fields[key], tree[key]
        tag = field.number << 3
        if isinstance(content, dict):
            inner = list(_steps(field.message_type, content))
            first = inner[0][1]
            if inner == [(_DOUBLE, first + n, n + 1 << 3 | 1) for n in range(3)]:
                # Vectors are most of what is written, and take a fifth of the steps so.
                yield _TRIPLE, first, tag | 2
            else:
                yield from [(_START, 0, tag | 2), *inner, (_END, 0, 0)]
        elif field.message_type:
            # A single message may come from a field with another number; a list keeps its tags.
            yield _COPY_ALL if field.is_repeated else _COPY, content, tag | 2
        elif field.type == field.TYPE_DOUBLE:
            yield _DOUBLE, content, tag | 1
        else:
            yield _SIGNED if field.type == field.TYPE_INT64 else _UNSIGNED, content, tag


@inlined
def _prepend_varint(out: NDArray[np.uint8], at: int, value: Any) -> int:
    if 0 <= value < 0x80:
        out[np.uint64(at - 1)] = value
        return at - 1
    bits, size = np.uint64(value), 1
    while size < _VARINT_BYTES and bits >> np.uint64(7 * size):
        size += 1
    for number in range(size):
        more = 0x80 if number < size - 1 else 0
        out[np.uint64(at - size + number)] = np.int64(bits >> np.uint64(7 * number)) & 0x7F | more
    return at - size


@inlined
def _prepend_double(out: NDArray[np.uint8], at: int, bits: Any, tag: int) -> int:
    if bits & 0x7FFFFFFFFFFFFFFF > 0x7FF0000000000000:  # NaN
        return at
    for place in range(8):
        out[np.uint64(at - 8) + np.uint64(place)] = bits >> (8 * place)
    return _prepend_varint(out, at - 8, tag)


@kernel
def _write(
    words: NDArray[np.int64], steps: NDArray[np.int64], source: bytes
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    room = len(words) * len(steps) * _MOST_BYTES_A_STEP
    for step in range(len(steps)):
        if steps[step, 0] == _COPY or steps[step, 0] == _COPY_ALL:
            for row in range(len(words)):
                span = words[row, steps[step, 1]]
                if not 0 <= span >> 32 <= span & 0xFFFFFFFF <= len(source):
                    raise ValueError("a span is outside its source")
                room += (span & 0xFFFFFFFF) - (span >> 32)
    out, ends = np.empty(room, np.uint8), np.empty(len(steps), np.int64)
    offsets = np.empty(len(words) + 1, np.int64)
    at, depth = room, 0
    offsets[-1] = at
    for row in range(len(words) - 1, -1, -1):
        for step in range(len(steps)):
            action, tag = steps[step, 0], steps[step, 2]
            value = words[np.uint64(row), np.uint64(steps[step, 1])]
            if action == _TRIPLE:
                end = at
                for number in range(3, 0, -1):
                    value = words[np.uint64(row), np.uint64(steps[step, 1] + number - 1)]
                    at = _prepend_double(out, at, value, number << 3 | 1)
                if at == end:
                    continue
                at = _prepend_varint(out, at, end - at)
            elif action == _DOUBLE:
                at = _prepend_double(out, at, value, tag)
                continue
            elif action == _END:
                ends[np.uint64(depth)] = at
                depth += 1
                continue
            elif action == _START:
                depth -= 1
                if ends[np.uint64(depth)] == at:
                    continue
                at = _prepend_varint(out, at, ends[np.uint64(depth)] - at)
            elif action <= _UNSIGNED:
                if value == ABSENT and action == _UNSIGNED:
                    continue
                at = _prepend_varint(out, at, value)
            elif not value:
                continue
            else:
                start, end = value >> 32, value & 0xFFFFFFFF
                while action == _COPY and start < end:
                    start += 1
                    if source[start - 1] < 0x80:
                        break
                at -= end - start
                for place in range(end - start):
                    out[np.uint64(at) + np.uint64(place)] = source[
                        np.uint64(start) + np.uint64(place)
                    ]
                if action == _COPY_ALL:
                    continue
            at = _prepend_varint(out, at, tag)
        offsets[row] = at
    for row in range(len(offsets)):
        offsets[row] -= at
    return out[at:], offsets
