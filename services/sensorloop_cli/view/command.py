"""`view`."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import sensorloop
from sensorloop.rec.recording import Recording
from sensorloop_cli.output import note
from sensorloop_cli.signals import stop_signal
from sensorloop_cli.view import live
from sensorloop_cli.view.gate import HOST, Gate
from sensorloop_cli.view.stage import Stage


def is_recording(word: str) -> bool:
    """As against a pattern of channels."""
    return word.lower().endswith(".rec") or (len(word) < 256 and any(Path(word).glob("*.rec")))


def channels(address: str | None, patterns: Sequence[str], port: int, origins: list[str]) -> None:
    with (
        sensorloop.connect(address, name="sensorloop view") as loop,
        Gate(port, origins, note) as gate,
    ):
        receiver = loop.batches(list(patterns), latest=True, keep_bytes=live.KEEP_BYTES)
        stop, stage = stop_signal(), Stage(gate, note)
        with _opened(stage, gate, f"sensorloop at {loop.address}", None):
            live.follow(receiver, stage, stop)


def recording(
    path: Path, patterns: Sequence[str], port: int, origins: list[str], rate: float, loop: bool
) -> None:
    from sensorloop_cli.view.playback import Playback

    with Recording(path) as source, Gate(port, origins, note) as gate:
        stop, stage, playback = stop_signal(), Stage(gate, note), Playback(source, patterns, rate)
        stage.control = playback.control
        with _opened(stage, gate, path.name, playback.span):
            for channel in playback.channels:
                stage.announce(channel)
            playback.run(stage, stop, loop)


@contextmanager
def _opened(stage: Stage, gate: Gate, name: str, span: tuple[int, int] | None) -> Iterator[None]:
    stage.open(name, span)
    with closing(stage):
        print(f"ready: ws://{HOST}:{gate.server_address[1]}")
        print("In Foxglove or Lichtblick, open it as a Foxglove WebSocket connection.", flush=True)
        yield
