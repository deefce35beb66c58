"""Writes the dashboards as JSON into the folder that it is given, with Grafana's own schema."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    BigValueGraphMode,
    BigValueTextMode,
)

PROMETHEUS = model.DataSourceRef(type_val="prometheus", uid="prometheus")


class Panel(NamedTuple):
    title: str
    unit: str
    queries: dict[str, str]
    """By legend."""
    description: str = ""
    latest: bool = False
    """True to show the present values, and no curves."""


def rate(metric: str) -> str:
    return f"rate(sensorloop_{metric}[$__rate_interval])"


def quantile(share: float, metric: str, by: str, where: str = "") -> str:
    buckets = rate(f"{metric}_bucket{where and '{' + where + '}'}")
    return f"histogram_quantile({share}, sum by ({by}, le) ({buckets}))"


def job_p95(title: str, services: str) -> Panel:
    p95 = quantile(0.95, "job_latency_seconds", "channel", f'service=~"{services}"')
    meaning = "From the publication of an input to that of what a job has made of it."
    return Panel(title, "s", {"{{channel}}": p95}, meaning)


def job_rate(title: str, service: str) -> Panel:
    samples = rate(f'job_samples_total{{service="{service}"}}')
    return Panel(title, "hertz", {"{{name}}: {{channel}}": samples})


def process(service: str) -> list[Panel]:
    own = f'{{service="{service}"}}'
    cpu = f"rate(process_cpu_seconds_total{own}[$__rate_interval])"
    return [
        Panel("CPU", "percentunit", {service: cpu}, "100% is one core."),
        Panel("Memory", "bytes", {service: f"process_resident_memory_bytes{own}"}),
    ]


SPARE = "(sensorloop_recorder_free_bytes - sensorloop_recorder_floor_bytes)"
FILLING = "clamp_min(-deriv(sensorloop_recorder_free_bytes[2m]), 1)"
DISK = Panel(
    "Disk space left", "decbytes", {"spare": SPARE}, "Above the floor at which recordings end."
)
TIME_TO_FULL = Panel(
    "Time until the disk is full",
    "dtdurations",
    {"left": f"clamp({SPARE} / {FILLING}, 0, 30 * 86400)"},
    "At the pace of the last two minutes; 30 days at most.",
    latest=True,
)
LATENESS = Panel(
    "Replay lateness, p99",
    "s",
    {"{{name}}: {{channel}}": 'sensorloop_replay_lateness_seconds{quantile="0.99"}'},
    "How long after their due times samples were handed over, since the replay began.",
)
DROPS = Panel(
    "Drops",
    "cps",
    {
        "lost by full subscribers": f"sum({rate('bus_dropped_total')})",
        "missed by the {{service}}": f"sum by (service) ({rate('job_missed_total')})",
    },
    "Samples a second. Each reaches its subscriber, and a recording, as a gap.",
)
ENCODED = [rate(f'job_{what}_total{{service="encoder"}}') for what in ("payload_bytes", "samples")]
OFFSET = "sensorloop_clock_offset_seconds"
MEASUREMENTS = rate("osi_measurements_total")

DASHBOARDS = {
    "Overview": [
        Panel("Services", "bool_on_off", {"{{service}}": "sensorloop_up"}, latest=True),
        TIME_TO_FULL,
        Panel(
            "FPS for each camera",
            "hertz",
            {"{{channel}}": rate('bus_samples_total{kind="camera"}')},
        ),
        job_p95("p95 for each camera", "encoder|preprocess"),
        DROPS,
        DISK,
        LATENESS,
        Panel(
            "Alerts that fire",
            "none",
            {"alerts": 'count(ALERTS{alertstate="firing"}) or vector(0)'},
            "Prometheus lists them.",
        ),
    ],
    "Bus": [
        Panel("Samples", "hertz", {"{{channel}}": rate("bus_samples_total")}),
        Panel("Payload", "Bps", {"{{channel}}": rate("bus_payload_bytes_total")}),
        Panel("Drops", "cps", {"{{channel}}": rate("bus_dropped_total")}),
        Panel("Longest backlog", "bytes", {"backlog": "sensorloop_bus_backlog_max_bytes"}),
        Panel(
            "Shared memory",
            "bytes",
            {"in use": "sensorloop_bus_pool_used_bytes", "all": "sensorloop_bus_pool_bytes"},
        ),
        Panel("Subscriptions", "none", {"subscriptions": "sensorloop_bus_subscribers"}),
        Panel(
            "gRPC calls",
            "reqps",
            {"{{service}}: {{code}}": f"sum by (service, code) ({rate('calls_total')})"},
        ),
        Panel("Redis", "bool_on_off", {"{{service}}": "sensorloop_redis_up"}, latest=True),
        *process("bus"),
    ],
    "Encoder": [
        Panel(
            "Back end",
            "none",
            {"{{backend}} {{reason}}": "sensorloop_encoder_backend"},
            "Where a new video session would go, and why.",
            latest=True,
        ),
        Panel("Sessions", "none", {"{{backend}} {{reason}}": "sensorloop_encoder_sessions"}),
        job_rate("FPS", "encoder"),
        job_p95("p95", "encoder"),
        Panel(
            "Mutex wait, p95",
            "s",
            {"GPU {{gpu}}": quantile(0.95, "encoder_mutex_wait_seconds", "gpu")},
            "Empty without NVENC.",
        ),
        Panel(
            "Time a frame, p95",
            "s",
            {"{{codec}} on {{backend}}": quantile(0.95, "encoder_frame_seconds", "backend, codec")},
        ),
        Panel(
            "Bytes a frame",
            "decbytes",
            {"{{channel}}": " / ".join(ENCODED)},
        ),
        *process("encoder"),
    ],
    "Preprocess": [
        Panel(
            "Back end",
            "none",
            {"{{backend}} {{reason}}": "sensorloop_preprocess_backend"},
            latest=True,
        ),
        Panel(
            "Time a stage, p95",
            "s",
            {
                "{{stage}} on {{backend}}": quantile(
                    0.95, "preprocess_stage_seconds", "stage, backend"
                )
            },
        ),
        job_rate("FPS", "preprocess"),
        job_p95("p95", "preprocess"),
        *process("preprocess"),
    ],
    "OSI": [
        Panel(
            "Objects and detections",
            "none",
            {
                name: f"{rate(f'osi_{name}_total')} / {MEASUREMENTS}"
                for name in ("objects", "detections")
            },
            "Moving objects in the ground truth and in the result, for each measurement.",
        ),
        Panel("Measurements", "hertz", {"all jobs and calls": MEASUREMENTS}),
        job_rate("Sensors", "osi"),
        job_p95("p95", "osi"),
        *process("osi"),
    ],
    "Recorder": [
        Panel("Write speed", "Bps", {"{{name}}": rate("recorder_written_bytes_total")}),
        TIME_TO_FULL,
        DISK,
        Panel("Seal backlog", "decbytes", {"backlog": "sensorloop_recorder_seal_backlog_bytes"}),
        Panel(
            "Samples missed",
            "none",
            {"{{name}}": 'sum by (name) (sensorloop_job_missed_total{service="recorder"})'},
        ),
        Panel(
            "Clock offsets",
            "s",
            {"{{name}}: {{channel}}": f"{OFFSET} - min_over_time({OFFSET}[5m])"},
            "Host time less a channel's time, above its least in five minutes.",
        ),
        Panel("Clock jitter", "s", {"{{name}}: {{channel}}": "sensorloop_clock_jitter_seconds"}),
        Panel(
            "The host's clock follows",
            "none",
            {"{{source}}": "sensorloop_host_clock_sync == 1"},
            latest=True,
        ),
        *process("recorder"),
    ],
    "Replay": [
        Panel("Position", "s", {"{{name}}": "sensorloop_replay_position_seconds"}),
        Panel("Active faults", "none", {"{{name}}": "sensorloop_replay_faults"}),
        LATENESS,
        job_rate("Samples", "replay"),
        *process("replay"),
    ],
}


def build(title: str, panels: list[Panel]) -> model.Dashboard:
    others = dashboard.DashboardLink("sensorloop").type(model.DashboardLinkType.DASHBOARDS)
    board = (
        dashboard.Dashboard(title)
        .uid(f"sensorloop-{title.lower()}")
        .tags(["sensorloop"])
        .refresh("5s")
        .time("now-5m", "now")
        .link(others.tags(["sensorloop"]).keep_time(True))
    )
    for number, panel in enumerate(panels, 1):
        built = _latest(panel) if panel.latest else _curves()
        built.id(number).title(panel.title).description(panel.description).unit(panel.unit)
        built.datasource(PROMETHEUS).span(12).height(8)
        for name, (legend, expression) in zip("ABCD", panel.queries.items(), strict=False):
            query = prometheus.Dataquery().ref_id(name).expr(expression).legend_format(legend)
            built.with_target(query.instant() if panel.latest else query.range())
        board.with_panel(built)
    return board.build()


def _curves() -> Any:
    return timeseries.Panel().min(0).legend(common.VizLegendOptions().show_legend(True))


def _latest(panel: Panel) -> Any:
    last = common.ReduceDataOptions().calcs(["lastNotNull"])
    # A unit of "none" marks a series whose labels are all that it has to say.
    text = BigValueTextMode.NAME if panel.unit == "none" else BigValueTextMode.AUTO
    steps = [model.Threshold(None, "red"), model.Threshold(1, "green")]
    return (
        stat.Panel()
        .reduce_options(last)
        .text_mode(text)
        .graph_mode(BigValueGraphMode.NONE)
        .color_mode(BigValueColorMode.VALUE)
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    )


if __name__ == "__main__":
    for title, panels in DASHBOARDS.items():
        text = JSONEncoder(sort_keys=True, indent=1).encode(build(title, panels))
        Path(sys.argv[1], f"{title.lower()}.json").write_text(f"{text}\n")
