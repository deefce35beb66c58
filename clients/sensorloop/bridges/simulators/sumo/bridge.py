"""SUMO as an adapter for the bridge core."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Self

from osi3.osi_groundtruth_pb2 import GroundTruth
from osi3.osi_trafficcommand_pb2 import TrafficCommand
from osi3.osi_trafficcommandupdate_pb2 import TrafficCommandUpdate
from osi3.osi_trafficupdate_pb2 import TrafficUpdate

from sensorloop.bridges.simulators.actions import carry_out
from sensorloop.bridges.simulators.feed import Reading
from sensorloop.bridges.simulators.osi_writing import ground_truth, traffic_update
from sensorloop.bridges.simulators.stepped import Step
from sensorloop.bridges.simulators.sumo import scenario
from sensorloop.bridges.simulators.sumo.bodies import Bodies
from sensorloop.bridges.simulators.sumo.library import REFUSALS, libsumo, start
from sensorloop.bridges.simulators.sumo.orders import Orders
from sensorloop.bridges.simulators.sumo.roads import Roads
from sensorloop.bridges.simulators.traffic import ANSWERS, TRUTH, UPDATE, Traffic
from sensorloop.errors import ConflictError, InvalidError
from sensorloop.formats.osi_messages import osi_channel


class Sumo(Traffic):
    """SUMO's library runs one simulation in a process."""

    def __init__(
        self,
        files: Sequence[Path] = (),
        *,
        host: str | None = None,
        step_ms: int = 50,
        seed: int | None = None,
        vehicles: int = scenario.USUAL_VEHICLES,
        options: Sequence[str] = (),
    ) -> None:
        """Without `files`, a circuit with so many `vehicles`. `options` are SUMO's own.

        The run ends when `host` arrives. Without one, the host is the first vehicle on the road,
        and after that has arrived the next.
        """
        if libsumo.simulation.isLoaded():
            raise ConflictError("this process runs a SUMO already")
        with ExitStack() as resources:
            if not files:
                folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
                files, host = scenario.generate(folder, vehicles, seed or 0), host or scenario.HOST
            ours = scenario.options_for(files) | {"--step-length": f"{step_ms / 1000}"}
            ours |= {"--no-step-log": "true", "--xml-validation": "never"}
            ours |= {} if seed is None else {"--seed": str(seed)}
            theirs = {option.partition("=")[0] for option in options}
            kept = chain.from_iterable(pair for pair in ours.items() if pair[0] not in theirs)
            start([*kept, *options])
            resources.callback(libsumo.close)
            self._roads = Roads()
            self._resources = resources.pop_all()
        self.step_ns, self.host_id = _nanoseconds(libsumo.simulation.getDeltaT()), None
        self._host_name, self._time_ns = host, 0
        self._awaited: str | None = None
        """The host's name, from the first step until it has been seen."""
        self._bodies = Bodies(self._roads, self.step_ns / 1e9)
        self._orders: dict[int, Orders] = {}
        self._truth = osi_channel(TRUTH, GroundTruth, rate_hz=1e9 / self.step_ns)
        self._update = osi_channel(UPDATE, TrafficUpdate, rate_hz=1e9 / self.step_ns)
        self.channels = self._truth, self._update, ANSWERS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._resources.close()
        if self._awaited and not failure:
            raise InvalidError(f"no vehicle {self._awaited!r} has come to be the host")

    def command(self, command: TrafficCommand) -> TrafficCommandUpdate:
        return carry_out(command, self._time_ns, self._orders_of)

    def steps(self) -> Iterator[Step]:
        simulation, bodies, road = libsumo.simulation, self._bodies, b""
        end, self._awaited = simulation.getEndTime(), self._host_name
        while simulation.getMinExpectedNumber() and not 0 <= end <= simulation.getTime():
            # As in SUMO's own outputs, a state has the time at which its step began.
            now = self._time_ns = _nanoseconds(simulation.getTime())
            try:
                self._advance()
            except REFUSALS as refusal:
                raise InvalidError(f"SUMO: {' '.join(str(refusal).split())}") from None
            if self._host_name in simulation.getArrivedIDList():
                return
            host = self._find_host()
            if len(bodies.table):
                centre = bodies.table[host or 0]
                road = self._roads.around(centre["x"], centre["y"])
            shown = dict.fromkeys([self.host_id, *self._orders])
            rows = [bodies.rows[number] for number in shown if number is not None]
            truth = ground_truth(now, self.host_id, bodies.table, bodies.references, road)
            update = traffic_update(now, bodies.table.take(rows), bodies.references)
            readings = Reading(self._truth, now, truth), Reading(self._update, now, update)
            yield Step(now, readings, answerable=host is not None)

    def _advance(self) -> None:
        for orders in self._orders.values():
            orders.prepare(self._time_ns / 1e9)
        libsumo.simulationStep()
        if self._orders:
            left = set(libsumo.vehicle.getIDList())
            names, rows = self._bodies.vehicles, self._bodies.rows
            self._orders = {n: o for n, o in self._orders.items() if names[rows[n]] in left}
        for orders in self._orders.values():
            orders.conclude()
        self._bodies.forget_arrived()
        self._bodies.read()

    def _find_host(self) -> int | None:
        """Its row."""
        bodies = self._bodies
        if self.host_id not in bodies.rows:
            name = self._host_name or min(
                bodies.vehicles, key=libsumo.vehicle.getDeparture, default=None
            )
            row = bodies.vehicles.index(name) if name in bodies.vehicles else None
            self.host_id = None if row is None else int(bodies.table["id"][row])
            self._awaited = self._awaited if row is None else None
        return None if self.host_id is None else bodies.rows[self.host_id]

    def _orders_of(self, number: int) -> Orders | None:
        bodies = self._bodies
        row = bodies.rows.get(number, len(bodies.table))
        if number not in self._orders and row < len(bodies.vehicles):
            self._orders[number] = Orders(bodies.vehicles[row], number, bodies)
        return self._orders.get(number)


def _nanoseconds(seconds: float) -> int:
    """SUMO counts whole milliseconds."""
    return round(seconds * 1000) * 10**6
