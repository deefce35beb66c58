"""Which recordings make way for new ones."""

from collections.abc import Sequence

from sensorloop.v1.recorder_pb2 import RecordingInfo
from sensorloop_runtime.config import RetentionConfig

KEEP_TAG = "keep"
DAY_NS = 86_400 * 10**9


def is_spared(recording: RecordingInfo) -> bool:
    """One that is not closed is still being written, or may have marks that cannot be read."""
    marked = recording.mark_count > 0 or KEEP_TAG in recording.tags
    return marked or not recording.closed


def next_to_go(
    recordings: Sequence[RecordingInfo],
    ended_ns: Sequence[int],
    limits: RetentionConfig,
    now_ns: int,
    free_bytes: int,
) -> tuple[str, str] | None:
    """The name of the oldest recording that breaks a limit, and why. They come oldest first."""
    size = sum(recording.size for recording in recordings)
    for recording, end_ns in zip(recordings, ended_ns, strict=True):
        if is_spared(recording):
            continue
        if limits.max_gb and size > limits.max_gb * 1e9:
            return recording.name, f"the recordings have more than {limits.max_gb:g} GB"
        if limits.keep_free_gb and free_bytes < limits.keep_free_gb * 1e9:
            return recording.name, f"less than {limits.keep_free_gb:g} GB are free"
        if limits.max_days and now_ns - end_ns > limits.max_days * DAY_NS:
            return recording.name, f"it is more than {limits.max_days:g} days old"
    return None
