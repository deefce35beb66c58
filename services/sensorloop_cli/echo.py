"""`echo`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

import sensorloop
from sensorloop.sample import Flag, Sample
from sensorloop_cli.output import encoding_text, printable

PREVIEW_BYTES = 32


def echo(address: str | None, patterns: Sequence[str], count: int | None, as_json: bool) -> None:
    with sensorloop.connect(address, name="sensorloop echo") as loop, suppress(KeyboardInterrupt):
        for sample in islice(loop.subscribe(list(patterns), latest=True), count):
            fields = {name: getattr(sample, name) for name in ("channel", "sequence", "time_ns")}
            fields |= {"bytes": len(sample.payload), "missed": sample.missed}
            fields["flags"] = [str(flag.name).lower() for flag in Flag if sample.flags & flag]
            fields["value"] = _preview(sample)
            if as_json:
                print(json.dumps(fields), flush=True)
                continue
            skipped = [f"({sample.missed} skipped)"] * bool(sample.missed)
            words = [
                f"{sample.channel} #{sample.sequence}",
                f"t={sample.time_ns} ns",
                f"{len(sample.payload)} B",
            ]
            print(
                printable("  ".join([*words, *fields["flags"], str(fields["value"]), *skipped])),
                flush=True,
            )


def _preview(sample: Sample) -> object:
    channel = sample.info
    if channel.dtype is not None:
        records = sample.array()
        if len(records) != 1:
            return f"{len(records)} records"
        return {name: _plain(records[name][0]) for name in channel.dtype.names or ()}
    if channel.encoding == "json":
        return str(sample.payload[: 8 * PREVIEW_BYTES], "utf-8", "replace")
    if channel.encoding == "raw":
        return sample.payload[:PREVIEW_BYTES].hex(" ")
    return encoding_text(channel)


def _plain(value: Any) -> object:
    """JSON has no NaN."""
    return np.where(np.isfinite(value), np.asarray(value).astype(object), None).tolist()  # type: ignore[call-overload]
