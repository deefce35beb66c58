"""Names for columns, files and topics."""

from collections import Counter
from collections.abc import Iterable


def distinct(names: Iterable[str]) -> list[str]:
    """With a number for each name that is missing or repeated."""
    found: dict[str, None] = {}
    tried: Counter[str] = Counter()
    for place, wanted in enumerate(names):
        name = wanted = wanted or f"column{place}"
        while name in found:
            tried[wanted] += 1
            name = f"{wanted}_{tried[wanted] + 1}"
        found[name] = None
    return list(found)
