"""Where chains run, and what each stage takes."""

from collections.abc import Mapping

from prometheus_client import Counter, Gauge, Histogram

BACKEND = Gauge("sensorloop_preprocess_backend", "1 for where chains run.", ["backend", "reason"])
FRAMES = Counter("sensorloop_preprocess_frames", "Frames that have passed a chain.", ["backend"])
STAGE_SECONDS = Histogram(
    "sensorloop_preprocess_stage_seconds",
    "What a stage takes for one frame.",
    ["stage", "backend"],
    buckets=[25e-6 * 2**n for n in range(17)],
)


def observe(backend: str, seconds: Mapping[str, float]) -> None:
    FRAMES.labels(backend).inc()
    for stage, taken in seconds.items():
        STAGE_SECONDS.labels(stage, backend).observe(taken)
