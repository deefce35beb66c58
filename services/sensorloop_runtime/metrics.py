"""MetricsService, and the bound on how many series a metric can have."""

import asyncio
import threading
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from sensorloop.v1 import metrics_pb2 as pb
from sensorloop.v1 import metrics_pb2_grpc as rpc
from sensorloop_runtime.status import Context

MAX_LABEL_SETS = 256

LabelSet = frozenset[tuple[str, str]]


class Bounded(Collector):
    """Users name channels and jobs. A label set that has a place keeps it until it is gone."""

    def __init__(self, source: Collector) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._admitted: dict[str, set[LabelSet]] = {}

    def collect(self) -> Iterator[Metric]:
        omitted = 0
        for family in self._source.collect():
            present = dict.fromkeys(map(_label_set, family.samples))
            with self._lock:
                kept = self._admitted.get(family.name, set()) & present.keys()
                kept.update([s for s in present if s not in kept][: MAX_LABEL_SETS - len(kept)])
                self._admitted[family.name] = kept
            omitted += len(present) - len(kept)
            family.samples = [sample for sample in family.samples if _label_set(sample) in kept]
            yield family
        meaning = f"Label sets that are left out, since their metric has {MAX_LABEL_SETS} already."
        yield GaugeMetricFamily("sensorloop_metrics_omitted", meaning, omitted)


class MetricsServicer(rpc.MetricsServiceServicer):
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._metrics = Bounded(prometheus_client.REGISTRY)

    async def GetMetrics(self, request: pb.GetMetricsRequest, _: Context) -> pb.GetMetricsResponse:
        text = await asyncio.to_thread(prometheus_client.generate_latest, self._metrics)
        return pb.GetMetricsResponse(text=text.decode())


def _label_set(sample: Sample) -> LabelSet:
    return frozenset(item for item in sample.labels.items() if item[0] not in ("le", "quantile"))
