"""OSI traces, one for each channel."""

from pathlib import Path

from sensorloop.formats.exporters.outflow import Outflow
from sensorloop.formats.osi_messages import type_in
from sensorloop.formats.osi_trace import write_trace


def write(outflow: Outflow, path: Path) -> None:
    outflow.keep(type_in, "OSI messages")
    packed = path.suffix.lower() in (".xz", ".gz")
    for name, own in outflow.files(path, "".join(path.suffixes[-1 - packed :])):
        with write_trace(own) as add:
            for _, sample in outflow.samples(name):
                add("", type_in(sample.info), bytes(sample.payload))
