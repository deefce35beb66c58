"""The fields of protobuf, ROS and JSON messages."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
from google.protobuf.message_factory import GetMessageClass

from sensorloop.batch import Batch, Ints
from sensorloop.messages.ros_types import ANY_COUNT, NUMBERS, RosType
from sensorloop.messages.table import column_of, objects
from sensorloop.messages.tables import tables
from sensorloop.query.fields import COMPONENTS, Array, Field, Leaf, Lists, Mask, both, unknown

# By protobuf's C++ type, from 1. Text is the rest.
_PROTOBUF_NUMBERS = dict(enumerate(["i8", "i8", "i8", "u8", "f8", "f4", "?", "i8"], 1))


def _lengths(lists: Sequence[Any]) -> Ints:
    return np.fromiter(map(len, lists), np.int64, len(lists))


class Protobuf(Field):
    """What lies in an unset message is missing. A message's own unset number has its default."""

    def __init__(
        self,
        name: str,
        size: int,
        descriptor: Any,
        load: Callable[[], list[Any]],
        known: Mask | None = None,
    ) -> None:
        super().__init__(name, size)
        self._descriptor, self._load, self._known = descriptor, load, known

    @cached_property
    def _messages(self) -> list[Any]:
        return self._load()

    def names(self) -> Collection[str]:
        return list(self._descriptor.fields_by_name)

    def present(self) -> Mask | None:
        return self._known

    def _member(self, name: str) -> Field:
        if not (field := self._descriptor.fields_by_name.get(name)):
            return super()._member(name)
        path, messages, known = f"{self.name}.{name}", self._messages, self._known
        values = list(map(attrgetter(name), messages))
        if field.message_type and field.message_type.GetOptions().map_entry:
            return _Map(path, field.message_type.fields_by_name["value"], values)
        if field.is_repeated:
            return Lists(_lengths(values), _of_type(path, field, list(chain.from_iterable(values))))

        def is_set() -> Mask:
            return np.array([message.HasField(name) for message in messages], bool)

        if field.message_type or field.containing_oneof:
            return _of_type(path, field, values, both(known, is_set()))
        scalar = _of_type(path, field, values, known)
        if field.has_presence:
            scalar.present = is_set  # type: ignore[method-assign]
        return scalar


def _of_type(path: str, field: Any, values: list[Any], known: Mask | None = None) -> Field:
    known = None if known is None or known.all() else known
    if field.message_type:
        return Protobuf(path, len(values), field.message_type, lambda: values, known)
    code = _PROTOBUF_NUMBERS.get(field.cpp_type)
    enum = field.enum_type and {value.name: value.number for value in field.enum_type.values}
    return Array(path, np.array(values, code) if code else objects(values), known, enum)


class _Map(Field):
    def __init__(self, name: str, value_field: Any, maps: list[Any]) -> None:
        super().__init__(name, len(maps))
        self._field = value_field
        self._maps = [{str(key): value for key, value in each.items()} for each in maps]

    def _member(self, name: str) -> Field:
        field = self._field
        default = (
            GetMessageClass(field.message_type)() if field.message_type else field.default_value
        )
        known = np.array([name in each for each in self._maps], bool)
        values = [each.get(name, default) for each in self._maps]
        return _of_type(f"{self.name}.{name}", field, values, known)

    def item(self, index: int) -> Field:
        return self.member(str(index))


class Sightings:
    """Without a schema, a misspelt name shows only in that no sample has it."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[str, None]] = {}
        self._asked: dict[tuple[str, str], None] = {}
        self.optional = False
        """Set while names are asked for that may well be in no sample."""

    def ask(self, owner: str, name: str, there: Collection[str]) -> None:
        seen = self._seen.setdefault(owner, {})
        self._asked[owner, name] = None
        if self.optional or name in there:
            seen[name] = None
        elif len(seen) < 1000:
            seen |= dict.fromkeys(there)

    def check(self) -> None:
        for owner, name in self._asked:
            if (seen := self._seen[owner]) and name not in seen:
                raise unknown(owner, "field", name, seen)


class Objects(Field):
    """Python's values, as `json.loads` and `Sample.values` give them. None is missing."""

    def __init__(self, name: str, values: Sequence[Any], sightings: Sightings) -> None:
        super().__init__(name, len(values))
        self._values, self._sightings = values, sightings

    @cached_property
    def _kinds(self) -> set[type]:
        return set(map(type, self._values))

    @cached_property
    def _keys(self) -> Collection[str]:
        return dict.fromkeys(chain.from_iterable(v for v in self._values if type(v) is dict))

    def names(self) -> Collection[str]:
        return dict.fromkeys(key.partition(".")[0] for key in self._keys)

    def _member(self, name: str) -> Field:
        if self._is_vector(name):
            return self.item(COMPONENTS.index(name))
        plain = self._kinds - {dict, type(None)}
        self._sightings.ask(
            self.name, name, [*self._keys, *self.names()] or ["no fields"] * bool(plain)
        )
        path, prefix = f"{self.name}.{name}", f"{name}."
        rows = [value if type(value) is dict else {} for value in self._values]
        # A ROS message in a list has its fields by their whole paths.
        inner = [key for key in self._keys if key.startswith(prefix)]
        if inner and name not in self._keys:
            nested = [{key[len(prefix) :]: row.get(key) for key in inner} for row in rows]
            return Objects(path, nested, self._sightings)
        return Objects(path, [row.get(name) for row in rows], self._sightings)

    def _is_vector(self, name: str | None) -> bool:
        if name not in tuple(COMPONENTS) or not self._kinds & {list, np.ndarray}:
            return False
        return not self.items[1].names()

    def spreads(self, name: str | None) -> bool:
        return bool(self._kinds & {list, np.ndarray}) and not self._is_vector(name)

    def _items(self) -> tuple[Ints, Field]:
        if self._kinds - {type(None), list, np.ndarray}:
            return super()._items()
        lists = [() if value is None else value for value in self._values]
        if self._kinds == {np.ndarray}:
            return _lengths(lists), Array(self.name, np.concatenate(lists))
        return _lengths(lists), Objects(
            self.name, list(chain.from_iterable(lists)), self._sightings
        )

    def leaf(self) -> Leaf:
        if dict in self._kinds:
            return super().leaf()
        if self._kinds <= {type(None)}:
            return Leaf(np.zeros(self.size, bool), np.zeros(self.size, bool))
        return Leaf(np.ma.getdata(column_of(list(self._values))), self.present())

    def present(self) -> Mask | None:
        if type(None) not in self._kinds:
            return None
        return np.array([value is not None for value in self._values], bool)


class Ros(Field):
    def __init__(
        self, name: str, batch: Batch, kind: RosType, sightings: Sightings, prefix: str = ""
    ) -> None:
        super().__init__(name, len(batch.rows))
        self._batch, self._sightings, self._prefix = batch, sightings, prefix
        self._fields = {field.name: field for field in kind.fields}

    def names(self) -> Collection[str]:
        return self._fields

    def _member(self, name: str) -> Field:
        if not (field := self._fields.get(name)):
            return super()._member(name)
        path, inner = f"{self.name}.{name}", self._prefix + name
        if isinstance(field.type, RosType) and field.length is None:
            return Ros(path, self._batch, field.type, self._sightings, inner + ".")
        if not self.size:
            numbers = field.type in NUMBERS and field.length != ANY_COUNT
            shape = (0,) if field.length is None else (0, field.length)
            return (
                Array(path, np.zeros(shape, bool))
                if numbers
                else Objects(path, [], self._sightings)
            )
        column = tables(self._batch, [inner])[0].columns[inner]
        if column.dtype != object or field.length is None:
            return Array(path, column)
        return Objects(path, column.tolist(), self._sightings)
