"""Closes the loop: a radar's SensorData goes in, and a TrafficCommand stops the host in time.

Start this, and then `sensorloop simulate --truth-only --lockstep --seconds 12`, or
`sensorloop bridge sumo --lockstep --seconds 12`, or a lockstep replay of either's `truth`.
Or let `sensorloop check braking.yaml` start it, which then sets the scene.
"""

import math
import os

from osi3.osi_sensordata_pb2 import SensorData
from osi3.osi_trafficcommand_pb2 import TrafficCommand

import sensorloop
from sensorloop.formats.osi_messages import OSI_VERSION, osi_channel

HOST, LEAD = 100, 110
RADAR = {"name": "radar", "preset": "radar", "position": [3.7, 0, 0.2]}
CRUISE, DECELERATION, MARGIN = 25.0, 7.0, 5.0


def gap_ahead(data: SensorData) -> tuple[float, float]:
    """To the nearest confirmed object in the host's path, in m, and how fast it closes."""
    gaps = [
        (seen.base.position.x - seen.base.dimension.length / 2, -seen.base.velocity.x)
        for seen in data.moving_object
        if seen.header.existence_probability > 0.8 and abs(seen.base.position.y) < 1.5
    ]
    return min(gaps, default=(math.inf, 0.0))


def safe_gap(closing: float) -> float:
    """What the host needs if the object brakes as hard as it can itself."""
    return MARGIN + (CRUISE**2 - max(CRUISE - closing, 0) ** 2) / (2 * DECELERATION)


with sensorloop.connect() as loop:
    measurements = loop.subscribe("truth/radar")
    commands = loop.publisher(osi_channel("traffic/command", TrafficCommand))
    if alone := "SENSORLOOP_SEED" not in os.environ:
        rig = {"sensors": [RADAR]}
        loop.jobs.create({"name": "radar", "sense": {"channel": "truth", "rig": rig}})

    def command(vehicle: int, speed: float | None = None, seconds: float = 0) -> None:
        message = TrafficCommand(version=OSI_VERSION, timestamp=data.timestamp)
        message.traffic_participant_id.value = vehicle
        if speed is not None:
            action = message.action.add().speed_action
            action.action_header.action_id.value = sample.sequence
            action.absolute_target_speed, action.duration = speed, seconds
        commands.send(message.SerializeToString(), sample.time_ns)

    try:
        print("waiting for the simulator", flush=True)
        braking_ns = None
        for sample in measurements:
            data = SensorData.FromString(bytes(sample.payload))
            gap, closing = gap_ahead(data)
            if sample.sequence == 0:
                if alone:
                    command(LEAD, 0, 5)
                # The host's driver looks away.
                command(HOST, CRUISE)
            elif not braking_ns and gap < safe_gap(closing):
                braking_ns = sample.time_ns
                print(f"braking at {sample.time_ns / 1e9:.2f} s, {gap:.1f} m behind")
                command(HOST, 0, CRUISE / DECELERATION)
            else:
                # In lockstep the simulator waits for an answer to each frame.
                command(HOST)
            if sample.time_ns >= 11.95e9:
                print(f"standing {gap:.1f} m behind")
                break
    finally:
        if alone:
            loop.jobs.stop("radar")
