"""Each format's own library, writing a load and reading it back. A reader returns the count."""

import struct
from collections.abc import Callable, Iterable
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import av
import can
import dpkt
import foxglove
import numpy as np
import pandas as pd  # type: ignore[import-untyped]
from asammdf import MDF, Signal
from mcap.reader import make_reader
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from osi3.osi_groundtruth_pb2 import GroundTruth
from pyubx2.ubxreader import UBXReader
from rosbags import rosbag1, rosbag2

from benchmarks.formats import loads
from benchmarks.formats.loads import START_NS, STEP_NS, Load
from sensorloop import layouts
from sensorloop.formats.mp4 import Packet, write_mp4


class Format(NamedTuple):
    library: str
    suffix: str
    load: Callable[[], Load]
    write: Callable[[Path, Load], None]
    read: Callable[[Path], int]
    exported: bool = True


def _count(items: Iterable[object]) -> int:
    return sum(1 for _ in items)


def write_mcap(path: Path, load: Load, compression: CompressionType = CompressionType.ZSTD) -> None:
    assert load.channel.schema
    with path.open("wb") as file:
        out = McapWriter(file, compression=compression)
        out.start("ros2")
        topic = out.register_channel(
            load.channel.name, "cdr", out.register_schema(*load.channel.schema)
        )
        for time_ns, payload in load.samples():
            out.add_message(topic, time_ns, payload, time_ns)
        out.finish()  # type: ignore[no-untyped-call]


def write_foxglove(path: Path, load: Load) -> None:
    assert load.channel.schema
    context, schema = foxglove.Context(), foxglove.Schema(**load.channel.schema._asdict())
    topic = foxglove.Channel(
        load.channel.name, schema=schema, message_encoding="cdr", context=context
    )
    with foxglove.open_mcap(path, context=context):
        for time_ns, payload in load.samples():
            topic.log(payload, log_time=time_ns)


def read_mcap(path: Path) -> int:
    """In the file's order, which is its quickest, and with the chunks' CRCs."""
    with path.open("rb") as file:
        return _count(make_reader(file, validate_crcs=True).iter_messages(log_time_order=False))


def _write_bag(bag: Any, load: Load, **digest: str) -> None:
    assert load.channel.schema
    name, _, definition = load.channel.schema
    with bag:
        topic = bag.add_connection(load.channel.name, name, msgdef=definition.decode(), **digest)
        for time_ns, payload in load.samples():
            bag.write(topic, time_ns, payload)


def _write_ros1(path: Path, load: Load) -> None:
    _write_bag(rosbag1.Writer(path), load, md5sum="0" * 32)


def _write_ros2(path: Path, load: Load) -> None:
    _write_bag(rosbag2.Writer(folder := path.with_suffix(""), version=8), load, rihs01="RIHS00")
    (folder / path.name).rename(path)


def _read_bag(path: Path) -> int:
    with (rosbag1 if path.suffix == ".bag" else rosbag2).Reader(path) as bag:
        return _count(bag.messages())


def _write_pcap(path: Path, load: Load) -> None:
    """The headers are made once."""
    udp = dpkt.udp.UDP(sport=2368, dport=2368, ulen=1214, data=load.pool[0])
    headers = bytes(dpkt.ethernet.Ethernet(data=dpkt.ip.IP(p=17, data=udp)))[:42]
    with path.open("wb") as file:
        packets = ((time_ns / 1e9, headers + payload) for time_ns, payload in load.samples())
        dpkt.pcap.Writer(file).writepkts(packets)


def _read_pcap(path: Path) -> int:
    with path.open("rb") as file:
        frames: Any = map(dpkt.ethernet.Ethernet, (frame for _, frame in dpkt.pcap.Reader(file)))
        return _count(frame.data.data.data for frame in frames)


def _write_can(path: Path, load: Load) -> None:
    records = np.frombuffer(b"".join(load.pool[: load.count]), layouts.CAN).tolist()
    fields = [(id_, data[:length].tobytes()) for id_, length, _, data in records]
    with can.Logger(path) as out:
        for (time_ns, _), (id_, data) in zip(load.samples(), cycle(fields), strict=False):
            message = can.Message(time_ns / 1e9, id_, is_extended_id=False, channel=0, data=data)
            out.on_message_received(message)


def _read_can(path: Path) -> int:
    with can.LogReader(path) as reader:
        return _count(reader)


def _columns(load: Load) -> dict[str, Any]:
    records = np.resize(np.frombuffer(b"".join(load.pool), load.channel.dtype), load.count)
    times_ns = START_NS + STEP_NS * np.arange(load.count)
    return {"time_ns": times_ns} | {name: records[name] for name in records.dtype.names or ()}


def _write_mdf(path: Path, load: Load) -> None:
    seconds = ((columns := _columns(load)).pop("time_ns") - START_NS) / 1e9
    with MDF(version="4.10") as mdf:
        mdf.append([Signal(c, seconds, name=n) for n, c in columns.items()], common_timebase=True)
        mdf.save(path)


def _read_mdf(path: Path) -> int:
    with MDF(path) as mdf:
        return len(mdf.select([f"signal{n}" for n in range(8)], copy_master=False)[0])


def _write_npy(path: Path, load: Load) -> None:
    columns = _columns(load)
    np.save(
        path, np.rec.fromarrays(list(columns.values()), [(n, c.dtype) for n, c in columns.items()])
    )


def _write_osi(path: Path, load: Load) -> None:
    with path.open("wb") as file:
        file.writelines(struct.pack("<I", len(frame)) + frame for frame in load.payloads())


def _read_osi(path: Path) -> int:
    with path.open("rb") as file:
        sizes = iter(lambda: int.from_bytes(file.read(4), "little"), 0)
        return _count(GroundTruth.FromString(file.read(size)) for size in sizes)


def _write_ubx(path: Path, load: Load) -> None:
    with path.open("wb") as file:
        file.writelines(load.payloads())


def _read_ubx(path: Path) -> int:
    """It only splits the messages, and checks no checksum. Parsing them is far slower."""
    with path.open("rb") as file:
        return _count(UBXReader(file, parsing=0))


def _write_mp4(path: Path, load: Load) -> None:
    first = load.pool[0]
    write_mp4(path, (Packet(load.channel, t, data, data is first) for t, data in load.samples()))


def _read_mp4(path: Path) -> int:
    with av.open(path) as video:
        return _count(bytes(packet) for packet in video.demux() if packet.size)


def _write_jpegs(path: Path, load: Load) -> None:
    path.mkdir()
    for number, picture in enumerate(load.payloads()):
        (path / f"{number}.jpg").write_bytes(picture)


def _read_jpegs(path: Path) -> int:
    return _count(file.read_bytes() for file in path.iterdir())


def _write_plain_mcap(path: Path, load: Load) -> None:
    write_mcap(path, load, CompressionType.NONE)


def _write_csv(path: Path, load: Load) -> None:
    pd.DataFrame(_columns(load)).to_csv(path, index=False)


def _can(suffix: str) -> Format:
    return Format("python-can", suffix, loads.can_frames, _write_can, _read_can)


FORMATS = {
    "mcap": Format("mcap", ".mcap", loads.images, write_mcap, read_mcap),
    "mcap-twists": Format("mcap", ".mcap", loads.twists, write_mcap, read_mcap),
    "mcap-uncompressed": Format("mcap", ".mcap", loads.images, _write_plain_mcap, read_mcap, False),
    "ros1": Format("rosbags", ".bag", loads.images, _write_ros1, _read_bag, False),
    "ros1-twists": Format("rosbags", ".bag", loads.twists, _write_ros1, _read_bag, False),
    "ros2": Format("rosbags", ".db3", loads.images, _write_ros2, _read_bag),
    "ros2-twists": Format("rosbags", ".db3", loads.twists, _write_ros2, _read_bag),
    "pcap": Format("dpkt", ".pcap", loads.datagrams, _write_pcap, _read_pcap),
    "candump": _can(".log"),
    "asc": _can(".asc"),
    "blf": _can(".blf"),
    "mdf": Format("asammdf", ".mf4", loads.signals, _write_mdf, _read_mdf),
    "csv": Format("pandas", ".csv", loads.signals, _write_csv, lambda p: len(pd.read_csv(p))),
    "npy": Format("NumPy", ".npy", loads.signals, _write_npy, lambda p: len(np.load(p)), False),
    "ubx": Format("pyubx2", ".ubx", loads.fixes, _write_ubx, _read_ubx, False),
    "osi": Format("protobuf", ".osi", loads.truths, _write_osi, _read_osi),
    "mp4": Format("PyAV", ".mp4", loads.packets, _write_mp4, _read_mp4, False),
    "jpeg": Format("read_bytes", "", loads.jpegs, _write_jpegs, _read_jpegs, False),
}
