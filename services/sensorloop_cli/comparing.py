"""`diff`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sensorloop.errors import InvalidError
from sensorloop.query import diff
from sensorloop.rec.keys import load_key
from sensorloop.rec.recording import Recording
from sensorloop_cli.output import print_json, print_table, printable, progress


def tolerances_in(words: Sequence[str]) -> dict[str, float]:
    """From `0.01`, which is for all fields, and `imu.accel=0.1`."""
    parts = [word.rpartition("=") for word in words]
    try:
        return {pattern.strip() or "*": float(number) for pattern, _, number in parts}
    except ValueError as error:
        raise InvalidError(f"write a tolerance as 0.01, or as imu.accel=0.01 ({error})") from None


def compare(
    paths: Sequence[Path], options: Mapping[str, Any], key_file: Path | None, as_json: bool
) -> bool:
    """Returns whether they are the same."""
    key = load_key(key_file) if key_file else None
    with Recording(paths[0], key) as a, Recording(paths[1], key) as b:
        total = sum(summary.count for recording in (a, b) for summary in recording.summary())
        with progress("comparing", total) as advance:
            result = diff(a, b, **options, progress=advance)
    if as_json:
        print_json(result.as_dict())
        return result.same
    print_table(
        ["channel", ">paired", ">different", ">only in A", ">only in B", ">ms apart", "first"],
        [
            (
                *(c.name, c.paired, c.different, c.only_a, c.only_b, f"{c.most_apart_ns / 1e6:g}"),
                f"{c.first.field} at {c.first.time_ns / 1e9:.6f} s" if c.first else "",
            )
            for c in result.channels
        ],
    )
    print(printable(f"first divergence: {result.first}") if result.first else "no difference")
    return result.same
