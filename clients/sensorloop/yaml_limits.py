"""Bounds on a YAML document, whose aliases let a few lines stand for gigabytes."""

from typing import Any, AnyStr

import yaml

MAX_DEPTH = 50
MAX_REPEATED = 1 << 20
"""Characters that aliases may add."""


def bounded(text: AnyStr, loader: Any = yaml.SafeLoader) -> AnyStr:
    """`text`, if its first document is within them. Raises as `loader` does for bad syntax."""
    # The size and the height of what each anchor names, and of each collection that is open.
    named: dict[str | None, tuple[int, int] | None] = {}
    opened: list[tuple[str | None, int, int]] = [(None, 0, 0)]
    repeated = 0
    for event in yaml.parse(text, loader):
        anchor, size, height = None, 1, 0
        match event:
            case yaml.CollectionStartEvent():
                named[event.anchor] = None
                opened.append((event.anchor, 0, 0))
            case yaml.CollectionEndEvent():
                anchor, size, height = opened.pop()
                height += 1
            case yaml.ScalarEvent():
                anchor, size = event.anchor, len(event.value) + 1
            case yaml.AliasEvent():
                if not (extent := named.get(event.anchor, (0, 0))):
                    raise _refusal(event, "a value holds itself")
                size, height = extent
                repeated += size
            case yaml.DocumentEndEvent():
                break
        named[anchor] = size, height
        outer, outer_size, outer_height = opened[-1]
        opened[-1] = outer, outer_size + size, max(outer_height, height)
        if len(opened) - 1 + height > MAX_DEPTH:
            raise _refusal(event, f"it is nested too deeply; the limit is {MAX_DEPTH} levels")
        if repeated > MAX_REPEATED:
            raise _refusal(event, f"its anchors repeat more than {MAX_REPEATED:,} characters")
    return text


def _refusal(event: yaml.Event, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
