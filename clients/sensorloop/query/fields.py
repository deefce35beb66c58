"""The same field of many samples, decoded only as far as an expression goes into it."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sensorloop.batch import Ints
from sensorloop.errors import InvalidError, NotFoundError
from sensorloop.query.levels import offsets_within, starts_of

Mask = NDArray[np.bool_]
MOST_NAMED = 40
COMPONENTS = "xyzw"


@dataclass
class Leaf:
    """Numbers, truth values or text, one for each entry."""

    values: Any
    known: Mask | None = None
    """False where the value is missing. None if it never is."""
    enum: Mapping[str, int] | None = None


def both(a: Mask | None, b: Mask | None) -> Mask | None:
    return b if a is None else a if b is None else a & b


def unknown(owner: str, kind: str, name: str, names: Collection[str]) -> NotFoundError:
    """The likeliest come first, since there may be more than can be shown."""
    close = get_close_matches(name, names, 3)
    ordered = list(dict.fromkeys([*close, *names]))
    more = f" and {len(ordered) - MOST_NAMED} more" if len(ordered) > MOST_NAMED else ""
    has = ", ".join(ordered[:MOST_NAMED]) or "none"
    return NotFoundError(f"{owner} has no {kind} {name}; it has {has}{more}")


class Field:
    """`size` values of one type. It is a leaf, has members, or is a list of items."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self._members: dict[str, Field] = {}

    def member(self, name: str) -> "Field":
        if name not in self._members:
            self._members[name] = self._member(name)
        return self._members[name]

    def _member(self, name: str) -> "Field":
        raise unknown(self.name, "field", name, self.names())

    def names(self) -> Collection[str]:
        return ()

    def spreads(self, name: str | None) -> bool:
        """Whether that member, or with None its value, is to be looked for in each of its items."""
        return False

    @cached_property
    def items(self) -> "tuple[Ints, Field]":
        """How many each value has, and all of them."""
        return self._items()

    def _items(self) -> "tuple[Ints, Field]":
        raise InvalidError(f"{self.name} is no list")

    def leaf(self) -> Leaf:
        names = ", ".join(list(self.names())[:MOST_NAMED])
        raise InvalidError(f"{self.name} is no value" + (names and f"; it has the fields {names}"))

    def present(self) -> Mask | None:
        return None

    def item(self, index: int) -> "Field":
        counts, items = self.items
        places = np.full(self.size, index) + (counts if index < 0 else 0)
        known = (places >= 0) & (places < counts)
        return Taken(items, starts_of(counts) + places, known, f"{self.name}[{index}]")


class Array(Field):
    """Along the first axis. Further axes are lists, and the members of records are members."""

    def __init__(
        self,
        name: str,
        values: NDArray[Any],
        known: Mask | None = None,
        enum: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(name, len(values))
        self._values, self._known, self._enum = values, known, enum

    def names(self) -> Collection[str]:
        vector = self._values.ndim == 2 and self._values.shape[1] <= len(COMPONENTS)
        return self._values.dtype.names or (
            list(COMPONENTS[: self._values.shape[1]]) if vector else []
        )

    def _member(self, name: str) -> Field:
        if name not in self.names():
            return super()._member(name)
        if self._values.dtype.names:
            return Array(f"{self.name}.{name}", self._values[name], self._known)
        return self.item(COMPONENTS.index(name))

    def spreads(self, name: str | None) -> bool:
        return name is None and math.prod(self._values.shape[1:]) != 1

    def _items(self) -> tuple[Ints, Field]:
        if self._values.ndim == 1:
            return super()._items()
        _, length, *rest = self._values.shape
        known = None if self._known is None else self._known.repeat(length)
        items = self._values.reshape(self.size * length, *rest)
        return np.full(self.size, length), Array(self.name, items, known)

    def item(self, index: int) -> Field:
        if self._values.ndim == 1:
            return super().item(index)
        if not -(length := self._values.shape[1]) <= index < length:
            raise InvalidError(f"{self.name} has {length} items, so there is no [{index}]")
        return Array(f"{self.name}[{index}]", self._values[:, index], self._known)

    def leaf(self) -> Leaf:
        if self._values.dtype.names:
            return super().leaf()
        return Leaf(self._values.reshape(self.size), self._known, self._enum)

    def present(self) -> Mask | None:
        return self._known


class Lists(Field):
    def __init__(self, counts: Ints, items: Field) -> None:
        super().__init__(items.name, len(counts))
        self.items = counts, items

    def spreads(self, name: str | None) -> bool:
        return True

    def present(self) -> Mask | None:
        return self.items[0] > 0


class Single(Lists):
    """Lists of one item each, which can be used as that item: the samples of most structs."""

    def spreads(self, name: str | None) -> bool:
        return False

    def _member(self, name: str) -> Field:
        return self.items[1].member(name)

    def names(self) -> Collection[str]:
        return self.items[1].names()


class Members(Field):
    """Members that are computed when they are asked for, and else those of `rest`."""

    def __init__(
        self,
        name: str,
        size: int,
        members: Mapping[str, Callable[[], Field | NDArray[Any]]],
        rest: Field | None = None,
    ) -> None:
        super().__init__(name, size)
        self._own, self._rest = members, rest

    def names(self) -> Collection[str]:
        return [*self._own, *(self._rest.names() if self._rest else ())]

    def _member(self, name: str) -> Field:
        if name in self._own:
            member = self._own[name]()
            return member if isinstance(member, Field) else Array(f"{self.name}.{name}", member)
        if self._rest and name in self._rest.names():
            return self._rest.member(name)
        return super()._member(name)


class Taken(Field):
    """Some values of another field. A position counts only where `known` is true."""

    def __init__(
        self, whole: Field, positions: Ints, known: Mask | None = None, name: str = ""
    ) -> None:
        super().__init__(name or whole.name, len(positions))
        self._whole, self._known = whole, known
        self._positions = positions if known is None else np.where(known, positions, 0)

    def _of(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[self._positions] if len(values) else np.zeros(self.size, values.dtype)

    def names(self) -> Collection[str]:
        return self._whole.names()

    def _member(self, name: str) -> Field:
        return Taken(self._whole.member(name), self._positions, self._known)

    def spreads(self, name: str | None) -> bool:
        return self._whole.spreads(name)

    def _items(self) -> tuple[Ints, Field]:
        all_counts, items = self._whole.items
        counts = self._of(all_counts) * (1 if self._known is None else self._known)
        firsts = np.repeat(self._of(starts_of(all_counts)), counts)
        return counts, Taken(items, firsts + offsets_within(counts))

    def leaf(self) -> Leaf:
        leaf = self._whole.leaf()
        known = None if leaf.known is None else self._of(leaf.known)
        return Leaf(self._of(leaf.values), both(known, self._known), leaf.enum)

    def present(self) -> Mask | None:
        present = self._whole.present()
        return both(None if present is None else self._of(present), self._known)


class Chain(Field):
    """Fields one after the other: a channel's batches, whose descriptions may differ."""

    def __init__(self, parts: Sequence[Field]) -> None:
        super().__init__(parts[0].name, sum(part.size for part in parts))
        self._parts = parts

    def names(self) -> Collection[str]:
        return self._parts[-1].names()

    def _member(self, name: str) -> Field:
        return Chain([part.member(name) for part in self._parts])

    def spreads(self, name: str | None) -> bool:
        return any(part.spreads(name) for part in self._parts)

    def _items(self) -> tuple[Ints, Field]:
        counts, items = zip(*(part.items for part in self._parts), strict=True)
        return np.concatenate(counts), Chain(items)

    def item(self, index: int) -> Field:
        return Chain([part.item(index) for part in self._parts])

    def leaf(self) -> Leaf:
        leaves = [part.leaf() for part in self._parts]
        values = np.concatenate([leaf.values for leaf in leaves])
        return Leaf(values, self._mask(leaf.known for leaf in leaves), leaves[-1].enum)

    def present(self) -> Mask | None:
        return self._mask(part.present() for part in self._parts)

    def _mask(self, masks: Iterable[Mask | None]) -> Mask | None:
        sized = list(zip(masks, self._parts, strict=True))
        if all(mask is None for mask, _ in sized):
            return None
        return np.concatenate([np.ones(p.size, bool) if m is None else m for m, p in sized])
