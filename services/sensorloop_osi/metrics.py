"""How much goes in and comes out, summed over all jobs and calls."""

from prometheus_client import Counter

from sensorloop_osi.session import Measurement

MEASUREMENTS = Counter("sensorloop_osi_measurements", "SensorData messages that were made.")
OBJECTS = Counter("sensorloop_osi_objects", "Moving objects in their frames, less the host.")
DETECTIONS = Counter("sensorloop_osi_detections", "Moving objects that they report.")


def counted(measurement: Measurement) -> Measurement:
    MEASUREMENTS.inc()
    OBJECTS.inc(len(measurement.sighting.scene.world.moving) - 1)
    DETECTIONS.inc(measurement.detected)
    return measurement
