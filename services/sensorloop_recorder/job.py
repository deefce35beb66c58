"""Recording channels into a folder of segments."""

from contextlib import suppress
from pathlib import Path

from sensorloop.batch import SIZE
from sensorloop.errors import ConflictError, Error, file_errors
from sensorloop.rec.mapped import map_file, read_header
from sensorloop.rec.writer import Writer
from sensorloop.services import recording_folder
from sensorloop_runtime.job_context import JobContext

# Room for a slow fdatasync before a live sensor's samples are lost.
QUEUE_BYTES = 512 << 20


class RecordJob:
    """A job that is resumed goes on in a new segment, since a file is never written twice."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        folder = recording_folder(context.data_folder, context.job.name)
        if folder.exists() and not context.resumed:
            raise ConflictError(f"there is a recording {context.job.name!r} already, in {folder}")
        patterns = list(context.job.record.channels)
        self._receiver = context.loop.batches(patterns, queue_bytes=QUEUE_BYTES)
        self._writer = _next_segment(folder)
        if context.resumed:
            self._writer.interruption()
            context.note("it was interrupted, and goes on in a new segment")

    def run(self) -> None:
        context, receiver = self._context, self._receiver
        with self._writer as writer:
            for batches in context.receive(receiver):
                writer.write(batches)
                for batch in batches:
                    output = context.outputs[batch.channel.name]
                    output.samples += len(batch.rows)
                    output.payload_bytes += int(batch.rows[:, SIZE].sum())
                for name, missed in receiver.missed.items():
                    context.outputs[name].missed = missed
            for channel, count in receiver.trailing_gaps():
                writer.gap(channel, count)
            if receiver.interrupted:
                writer.interruption()


def _next_segment(folder: Path) -> Writer:
    with file_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        earlier = sorted(folder.glob("[0-9]" * 6 + ".rec"))
    recording_id, segment = b"", 0
    for path in reversed(earlier):
        with suppress(Error):
            if header := read_header(path, map_file(path)):
                recording_id, segment = header.recording_id, header.segment + 1
                break
    path = folder / f"{int(earlier[-1].stem) + 1 if earlier else 0:06}.rec"
    return Writer(path, recording_id=recording_id, segment=segment)
