"""Replaying a recording. Samples go to the bus a little ahead, each with its due time."""

import time
from functools import partial

import numpy as np

from sensorloop.batch import DUE, MISSED, PUBLISH, SIZE, Batch, Ints
from sensorloop.bus.publisher import Publisher
from sensorloop.channel import Channel, as_patterns, matches
from sensorloop.errors import NotFoundError
from sensorloop.rec.merge import Group
from sensorloop.rec.recording import Recording
from sensorloop.services import SERVICES
from sensorloop.v1.job_pb2 import Job
from sensorloop_replay.clock import ReplayClock
from sensorloop_replay.selection import derived_afresh, locate
from sensorloop_runtime.job_context import JobContext

# A sample is sent between these two spans before it is due.
LEAST_AHEAD_NS, MOST_AHEAD_NS = 30_000_000, 50_000_000
# Further behind than this, all channels slow down together instead of catching up in a burst.
MAX_LATE_NS = 100_000_000
SAVE_EVERY_NS = 10**9
SUBSCRIBER_CHECK_SECONDS = 0.02
# How long a replay that starts with its service waits for the others; not all need to be running.
SERVICES_SECONDS = 10.0


class ReplayJob:
    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._job = job = context.job.replay
        self._position_ns = job.start_ns if job.HasField("start_ns") else None
        self._clock = ReplayClock(job.rate if job.HasField("rate") else 1.0, self._position_ns)
        self._recording = Recording(locate(context.data_folder, job.recording))
        patterns = as_patterns(list(job.channels))
        self._channels = [c for n, c in self._recording.channels.items() if matches(n, patterns)]
        if not self._channels:
            wanted = ", ".join(patterns)
            raise NotFoundError(f"{job.recording} has no channel that matches {wanted}")
        self._left_out: list[str] = []
        self._publishers: dict[str, Publisher] = {}
        self._slowed_ns = self._last_due_ns = self._saved_at_ns = 0
        if not context.with_service:
            self._open()

    def run(self) -> None:
        try:
            if self._context.with_service:
                self._await_services()
                self._open()
            self._await_subscribers()
            names = list(self._publishers)
            for group in self._recording.groups(names, start_ns=self._position_ns, latched=True):
                if not self._play(group):
                    break
        finally:
            self._close()

    def _await_services(self) -> None:
        """Their jobs are to miss nothing, and to have the channels that they derive."""
        context, deadline = self._context, time.monotonic() + SERVICES_SECONDS
        while set(SERVICES) - {"replay"} - context.insist(context.loop.services).keys():
            if context.stopping.wait(SUBSCRIBER_CHECK_SECONDS) or time.monotonic() > deadline:
                return

    def _open(self) -> None:
        loop = self._context.loop
        self._left_out = derived_afresh(self._channels, loop.channels().subscribers)
        for channel in self._channels:
            if channel.name not in self._left_out:
                self._publishers[channel.name] = loop.publisher(channel)
        self._report()

    def _close(self) -> None:
        # What was sent ahead plays out, so the position is that of the first sample not sent.
        time.sleep(max(0, self._last_due_ns - time.monotonic_ns()) / 1e9)
        if self._context.stopping.is_set():
            self._save()
        for publisher in self._publishers.values():
            # Or the next replay's subscribers would start with this one's last latched samples.
            publisher.close(unlatch=True)

    def _await_subscribers(self) -> None:
        context, wanted = self._context, self._job.wait_for_subscribers
        while wanted and not context.stopping.is_set():
            subscribers = context.insist(context.loop.channels).subscribers
            there = sum(
                any(matches(n, s.start.patterns) for n in self._publishers) for s in subscribers
            )
            if there >= wanted:
                break
            context.message = f"waiting for subscribers: {there} of {wanted}"
            context.stopping.wait(SUBSCRIBER_CHECK_SECONDS)
        self._report()

    def _play(self, group: Group) -> bool:
        """Returns False when the job is to stop."""
        clock, stopping = self._clock, self._context.stopping
        order = np.arange(len(group.times_ns)) if group.order is None else group.order
        times = group.times_ns[order]
        offsets = clock.offsets(times)
        by_row = np.empty_like(offsets)
        by_row[order] = offsets
        by_batch = np.split(by_row, np.cumsum([len(batch.rows) for batch in group.batches])[:-1])
        if not clock.origin_ns:
            self._saved_at_ns = time.monotonic_ns()
            clock.origin_ns = self._saved_at_ns + LEAST_AHEAD_NS
        sent = 0
        while sent < len(offsets):
            if self._position_ns is None or times[sent] > self._position_ns:
                self._position_ns = int(times[sent])
            if time.monotonic_ns() - self._saved_at_ns > SAVE_EVERY_NS:
                self._save()
            wait_ns = clock.origin_ns + int(offsets[sent]) - time.monotonic_ns()
            if stopping.wait(max(0, wait_ns - LEAST_AHEAD_NS) / 1e9):
                return False
            if -wait_ns > MAX_LATE_NS:
                clock.origin_ns -= wait_ns
                self._slowed_ns -= wait_ns
            horizon = time.monotonic_ns() + MOST_AHEAD_NS - clock.origin_ns
            stop = max(sent + 1, int(np.searchsorted(offsets, horizon)))
            self._send(group.batches, by_batch, offsets[sent], offsets[stop - 1])
            sent = stop
            self._report()
        return True

    def _send(self, batches: list[Batch], offsets: list[Ints], first: int, last: int) -> None:
        """Sends the samples whose offsets are from `first` to `last`."""
        window: list[tuple[Publisher, Batch]] = []
        to_wall_ns = time.time_ns() - time.monotonic_ns()
        for batch, own in zip(batches, offsets, strict=True):
            part = slice(np.searchsorted(own, first), np.searchsorted(own, last, side="right"))
            if part.start == part.stop:
                continue
            batch = batch.take(part)
            batch.rows[:, DUE] = own[part] + self._clock.origin_ns
            batch.rows[:, PUBLISH] = batch.rows[:, DUE] + to_wall_ns
            publisher = self._publishers[batch.channel.name]
            if publisher.channel is not batch.channel and publisher.channel != batch.channel:
                self._flush(window)
                publisher = self._reopen(batch.channel)
            window.append((publisher, batch))
        self._flush(window)
        self._last_due_ns = self._clock.origin_ns + int(last)

    def _flush(self, window: list[tuple[Publisher, Batch]]) -> None:
        self._context.insist(partial(self._context.loop.send_batches, window))
        for _, batch in window:
            output = self._context.outputs[batch.channel.name]
            output.samples += len(batch.rows)
            output.payload_bytes += int(batch.rows[:, SIZE].sum())
            output.missed += int(batch.rows[:, MISSED].sum())
        window.clear()

    def _reopen(self, channel: Channel) -> Publisher:
        """The recorded channel had another publisher here, with another description."""
        self._publishers[channel.name].close(unlatch=True)
        publisher = self._context.insist(partial(self._context.loop.publisher, channel))
        self._publishers[channel.name] = publisher
        return publisher

    def _save(self) -> None:
        self._saved_at_ns = time.monotonic_ns()
        if self._position_ns is not None:
            job = Job()
            job.CopyFrom(self._context.job)
            job.replay.start_ns = self._position_ns
            self._context.save(job)

    def _report(self) -> None:
        notes = []
        if self._left_out:
            notes.append(f"left out, since a job derives them afresh: {', '.join(self._left_out)}")
        if self._clock.skipped_ns:
            notes.append(f"skipped {self._clock.skipped_ns / 1e9:.0f} s without samples")
        if self._slowed_ns:
            notes.append(f"could not keep the rate, and took {self._slowed_ns / 1e9:.1f} s longer")
        self._context.message = "; ".join(notes)
