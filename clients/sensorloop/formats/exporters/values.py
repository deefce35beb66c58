"""Channels as tables of named values, for CSV and MDF."""

from collections.abc import Iterator

import numpy as np

from sensorloop.batch import Batch, Ints
from sensorloop.channel import Channel
from sensorloop.errors import DecodeError
from sensorloop.formats.exporters.outflow import Outflow
from sensorloop.lidar.sweeps import holds_packets
from sensorloop.messages.native import holds_pictures, wrapping_of
from sensorloop.messages.tables import Table, tables
from sensorloop.sample import Unpacker


def keep_values(outflow: Outflow) -> None:
    outflow.keep(lambda c: _has_values(c) and not outflow.lacks_decoder(c), "named values")


def _has_values(channel: Channel) -> bool:
    if channel.encoding in ("cdr", "ros1", "protobuf"):
        return bool(channel.schema) and not holds_pictures(channel)
    known = channel.metadata.get("protocol") in ("ubx", "nmea") or holds_packets(channel)
    return channel.encoding in ("struct", "json") or known


def tables_of(outflow: Outflow, batch: Batch) -> Iterator[tuple[Ints, list[Table]]]:
    """The times of some samples, and their tables. A cloud or a lidar's packet gives its points."""
    channel, times_ns = batch.channel, outflow.times_of(batch)
    if holds_packets(channel) or (channel.kind in ("lidar", "radar") and wrapping_of(channel)):
        for place, sample in enumerate(Unpacker().samples(batch)):
            try:
                points = sample.array()
            except DecodeError:
                outflow.skip(channel.name)
                continue
            columns = {name: points[name] for name in points.dtype.names or ()}
            yield times_ns, [Table("", np.full(len(points), place), columns)]
        return
    try:
        found = tables(batch)
    except DecodeError as error:
        if (half := len(batch.rows) // 2) == 0:
            if not any(skipped.source == channel.name for skipped in outflow.report.skipped):
                outflow.note(channel, error)
            outflow.skip(channel.name)
            return
        for part in slice(half), slice(half, None):
            yield from tables_of(outflow, batch.take(part))
    else:
        yield times_ns, found
