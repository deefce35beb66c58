"""Reading some fields of a repeated message into a table."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from numpy.typing import NDArray

from sensorloop.columns import Table
from sensorloop.errors import InvalidError, LimitError
from sensorloop.kernel import inlined, kernel
from sensorloop.protobuf import parse

MAX_ROWS = 1_000_000

# What the kernel does with a field.
_SKIP, _DOUBLE, _INT64, _INT32, _CHECK, _ONCE, _REPEATED, _ROW, _PARENT = range(9)
_SCALARS = {
    FieldDescriptor.TYPE_DOUBLE: _DOUBLE,
    FieldDescriptor.TYPE_INT64: _INT64,
    FieldDescriptor.TYPE_UINT64: _INT64,
    FieldDescriptor.TYPE_UINT32: _INT32,
    FieldDescriptor.TYPE_ENUM: _INT32,
}
_ACTION, _COLUMN, _INNER = range(3)
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_VECTOR_BYTES, _VECTOR_TAGS = 27, (1 << 3 | _FIXED64, 2 << 3 | _FIXED64, 3 << 3 | _FIXED64)
_IRREGULAR = -1


class Reader:
    """Gives a row for each message at the path `rows`, or one for the whole if that is empty.

    `fields` ties columns to paths within a row's message; absent fields read as zero. The column
    `span`, if there is one, is the row's own, and `parent` counts the repeated message above it.
    What a span holds is only checked if its column is named in `copied`.
    """

    def __init__(
        self,
        message: type[Message],
        rows: str,
        row_type: np.dtype[np.void],
        fields: Mapping[str, str],
        copied: Collection[str] = (),
    ) -> None:
        self._message, self._row_type = message, row_type
        columns = {name: number for number, name in enumerate(row_type.names or ())}
        self._width, self._parent = len(columns), columns.get("parent", -1)
        self._whole = not rows
        row = root = _Node(message.DESCRIPTOR)
        for name in rows.split(".") if rows else ():
            row = row.field(name)
            row.action = _PARENT if row.descriptor.is_repeated else row.action
        row.action, row.column = _ROW, columns.get("span", -1)
        for column, path in fields.items():
            node = row
            for name in path.split("."):
                node = node.field(name)
            node.column = columns[column]
            if column in copied:
                node.check_all()
        self._plan = _plan(root)

    def read(self, data: bytes, expected: int = 1) -> tuple[bytes, Table]:
        """The bytes that the spans refer to, and the table. `expected` rows need no second pass.

        The bytes are `data` itself unless a field is split or otherwise unusually encoded. The
        kernel leaves such bytes, like malformed ones, to the protobuf library.
        """
        # The rows that do not fit all go to the last one.
        words = np.empty((expected + 1, self._width), np.int64)
        count = _scan(data, self._plan, self._whole, self._parent, words)
        if count == _IRREGULAR:
            regular = canonical(self._message, data).SerializeToString()
            if regular == data:
                raise InvalidError(f"this {self._message.DESCRIPTOR.full_name} cannot be read")
            return self.read(regular, expected)
        if count > MAX_ROWS:
            raise LimitError(f"a message holds {count} items; the limit is {MAX_ROWS}")
        if count > expected:
            return self.read(data, count)
        return data, np.frombuffer(words, self._row_type, count)


def canonical(message: type[Message], data: bytes) -> Any:
    """`data` parsed, less unknown fields. Serialized again, it is regular to every Reader."""
    parsed = parse(message, data)
    parsed.DiscardUnknownFields()
    return parsed


class _Node:
    """A field that is read or checked, with those of its own fields that are."""

    def __init__(self, message_type: Any, descriptor: Any = None, action: int = _SKIP) -> None:
        self.message_type, self.descriptor, self.action = message_type, descriptor, action
        self.column = -1
        self.fields: dict[int, _Node] = {}

    def field(self, name: str) -> "_Node":
        field = self.message_type.fields_by_name[name]
        if field.message_type or field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            action = _REPEATED if field.is_repeated else _ONCE
        else:
            action = _CHECK if field.is_repeated else _SCALARS.get(field.type, _CHECK)
        return self.fields.setdefault(field.number, _Node(field.message_type, field, action))

    def check_all(self) -> None:
        for field in self.message_type.fields if self.message_type else ():
            self.field(field.name).check_all()


def _plan(root: _Node) -> NDArray[np.int16]:
    """By message and field number: the action, the column, and the field's own message or 0."""
    messages = [root]
    for message in messages:
        messages += [field for field in message.fields.values() if field.fields]
    numbers = 1 + max(3, *(number for message in messages for number in message.fields))
    plan = np.zeros((len(messages), numbers, 4), np.int16)
    for index, message in enumerate(messages):
        for number, field in message.fields.items():
            inner = messages.index(field) if field.fields else 0
            plan[index, number, :3] = field.action, field.column, inner
    return plan


@inlined
def _get(items: Any, at: int) -> Any:
    # An unsigned index spares the test for a negative one.
    return np.int64(items[np.uint64(at)])


@inlined
def _varint(data: bytes, at: int, end: int, most: int) -> tuple[Any, int]:
    """The value, and where it ends: past `end` if it is cut off or has over `most` bytes."""
    if at < end and _get(data, at) < 0x80:
        return _get(data, at), at + 1
    value = 0
    for number in range(min(most, end - at)):
        byte = _get(data, at + number)
        value |= (byte & 0x7F) << (7 * number)
        if byte < 0x80:
            return value, at + number + 1
    return 0, end + 1


@inlined
def _fixed64(data: bytes, at: int) -> Any:
    bits = np.int64(0)
    for place in range(8):
        bits |= np.int64(data[np.uint64(at) + np.uint64(place)]) << (8 * place)
    return bits


@inlined
def _vector(data: bytes, at: int, steps: Any, message: int, cells: Any, row: int) -> bool:
    """Reads a message in one go if it is the doubles 1, 2 and 3, as most of the bytes are."""
    if (_get(data, at), _get(data, at + 9), _get(data, at + 18)) != _VECTOR_TAGS:
        return False
    for number in range(3):
        step = message + 4 * (number + 1)
        if _get(steps, step + _ACTION) == _DOUBLE and _get(steps, step + _COLUMN) >= 0:
            cells[np.uint64(row + _get(steps, step + _COLUMN))] = _fixed64(
                data, at + 9 * number + 1
            )
    return True


@kernel
def _scan(
    data: bytes, plan: NDArray[np.int16], whole: bool, parent_column: int, words: NDArray[np.int64]
) -> int:
    """The number of rows, or _IRREGULAR. It reads no byte before it has found it within `end`."""
    steps, cells, width = plan.reshape(-1), words.reshape(-1), words.shape[1]
    outer = np.empty(2 * len(plan), np.int64)
    # `message` is where its steps start, and `row` where its cells do.
    depth, message, at, end = 0, 0, 0, len(data)
    count, row, parent = np.int64(whole), 0, -1
    cells[:width] = 0
    while True:
        if at >= end:
            if at > end:
                return _IRREGULAR
            if depth == 0:
                return int(count)
            depth -= 2
            message, end = _get(outer, depth), _get(outer, depth + 1)
            continue
        start = at
        tag, at = _varint(data, at, end, 4)
        number, wire = tag >> 3, tag & 7
        if number == 0:
            return _IRREGULAR
        # No field has the number 0, so its step is to skip.
        step = message + 4 * (number if number < plan.shape[1] else 0)
        action, column = _get(steps, step + _ACTION), _get(steps, step + _COLUMN)
        if wire == _FIXED64:
            if action == _DOUBLE and column >= 0 and at + 8 <= end:
                cells[np.uint64(row + column)] = _fixed64(data, at)
            at += 8
        elif wire == _DELIMITED:
            size, at = _varint(data, at, end, 4)
            stop = at + size
            # A scalar with a length is a packed list, or a field of another version.
            if stop > end or _SKIP < action <= _CHECK:
                return _IRREGULAR
            if action == _PARENT:
                parent += 1
            elif action == _ROW:
                row, count = min(int(count), len(words) - 1) * width, count + 1
                for each in range(width):
                    cells[np.uint64(row) + np.uint64(each)] = 0
                if parent_column >= 0:
                    cells[row + parent_column] = parent
            if action != _SKIP and column >= 0:
                before = _get(cells, row + column)
                if before:
                    if action == _ONCE or before & 0xFFFFFFFF != start:
                        return _IRREGULAR
                    start = before >> 32
                cells[np.uint64(row + column)] = start << 32 | stop
            inner = _get(steps, step + _INNER) * 4 * plan.shape[1]
            if inner and not (
                size == _VECTOR_BYTES and _vector(data, at, steps, inner, cells, row)
            ):
                outer[np.uint64(depth)], outer[np.uint64(depth + 1)] = message, end
                depth, message, end = depth + 2, inner, stop
            else:
                at = stop
        elif wire == _VARINT:
            value, at = _varint(data, at, end, 10)
            if column >= 0 and _INT64 <= action <= _INT32:
                cells[np.uint64(row + column)] = value if action == _INT64 else value & 0xFFFFFFFF
        elif wire == _FIXED32:
            at += 4
        else:
            return _IRREGULAR
