"""Two hosts in network namespaces, with Redis on the switch between them."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

import sensorloop
from sensorloop.bus.access import CALL_SILENCE_SECONDS
from tests.hosts.cluster import TOKEN
from tests.hosts.network import SWITCH_ADDRESS, Network
from tests.processes import COMMAND, eventually, program, started

pytestmark = pytest.mark.slow

# Runs each line that it reads, and answers with the value of `_`.
CONSOLE = """
import json, sys, threading, time, sensorloop
loop, got, sent, stop = sensorloop.connect(), {}, {}, threading.Event()
def listen(samples):
    for sample in samples:
        got.setdefault(sample.channel, []).append((sample.time_ns, sample.missed))
def send(publisher):
    sent[name := publisher.channel.name] = 0
    while not stop.wait(0.01):
        publisher.send(bytes(200_000), sent[name])
        sent[name] += 1
def beside(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()
def publisher(name, **fields):
    return loop.publisher(name, encoding="raw", **fields)
for line in sys.stdin:
    _ = None
    exec(line)
    print(json.dumps(_), flush=True)
"""


class Host:
    def __init__(self, network, name, folder, stack, called=None):
        network.add(name)
        self.data = folder / name
        settings = {
            "ADDRESS": "127.0.0.1:20051",
            "TOKEN": TOKEN,
            "REDIS": f"{SWITCH_ADDRESS}:20379",
            "HOST_NAME": called or name,
        }
        variables = [f"SENSORLOOP_{key}={value}" for key, value in settings.items()]
        self._inside, self._stack = [*network.inside(name), "env", *variables], stack
        self.services = []

    def start(self):
        options = "--listen", "0.0.0.0", "--port", 20051, "--data", self.data
        self.services = [
            self._stack.enter_context(started(*self._inside, COMMAND, "serve", name, *options))
            for name in ("bus", "recorder")
        ]

    def attend(self):
        assert self.run("status", "bus", "recorder", "--wait", 40).returncode == 0
        self._console = self._stack.enter_context(
            started(*self._inside, sys.executable, "-c", CONSOLE)
        )

    def kill(self):
        for process in *self.services, self._console:
            process.kill()

    def run(self, *arguments):
        command = map(str, [*self._inside, COMMAND, *arguments])
        return subprocess.run(list(command), capture_output=True, text=True, timeout=60)

    def do(self, line):
        print(line, file=self._console.stdin, flush=True)
        return json.loads(self._console.stdout.readline())

    def value(self, expression):
        return self.do(f"_ = {expression}")

    @property
    def is_linked(self):
        return self.value("[host.problem for host in loop.hosts()]") == ["", ""]


@pytest.fixture
def lan(tmp_path):
    redis = program("redis-server"), "--bind", SWITCH_ADDRESS, "--port", 20379, "--save", ""
    with Network() as network, ExitStack() as stack:
        stack.enter_context(started(*network.inside("switch"), *redis, "--protected-mode", "no"))
        hosts = [Host(network, name, tmp_path, stack) for name in "ab"]
        for step in Host.start, Host.attend:
            for host in hosts:
                step(host)
        eventually(lambda: all(host.is_linked for host in hosts))
        yield network, *hosts


def test_every_loss_on_a_cut_link_is_counted_and_the_link_returns(lan):
    network, a, b = lan
    a.do("loop.recordings.start('r', 'b/*'); s = loop.subscribe('b/*'); beside(listen, s)")
    b.do("beside(send, publisher('b/waits')); beside(send, publisher('b/live', live=True))")
    b.do("ending = publisher('b/ends'); ending.send(b'', 0)")
    eventually(lambda: a.value("len(got)") == 3)

    # A short cut loses nothing.
    network.cut("b")
    before = b.value("sent['b/waits']")
    eventually(lambda: b.value("sent['b/waits']") > before + 20)
    network.mend("b")
    eventually(lambda: a.value("len(got['b/waits'])") > before + 25)
    assert a.value("s.missed.total()") == 0

    network.cut("b")
    eventually(lambda: a.value("sorted(s.interrupted)") == ["b/ends", "b/live", "b/waits"])
    eventually(lambda: b.value("len(loop.channels().subscribers)") == 0)
    before = b.value("sent['b/waits']")
    eventually(lambda: b.value("sent['b/waits']") > before + 20)
    b.do("ending.send_many([b''] * 4, range(1, 5)); ending.close()")
    b.do("brief = publisher('b/brief'); brief.send_many([b''] * 7, range(7)); brief.close()")
    b.do("beside(send, publisher('b/new'))")
    a.do("late = loop.subscribe('b/live')")
    # Each host now gives the same name to a publisher of its own.
    for host, number in (a, 1), (b, 2):
        host.do(f"twin = publisher('twin'); twins = loop.subscribe('twin'); N = {number}")
    network.mend("b")
    mended = time.monotonic()
    eventually(lambda: a.is_linked and b.is_linked)
    assert time.monotonic() - mended < 10

    eventually(lambda: a.value("'b/new' in got"))
    b.do("stop.set(); time.sleep(0.2)")
    sent = b.value("sent") | {"b/ends": 5, "b/brief": 7}
    accounted = "{name: len(got.get(name, ())) + s.missed[name] for name in s.hosts}"
    eventually(lambda: a.value(accounted) == sent)
    for name, samples in a.value("got").items():
        times = [-1] + [time_ns for time_ns, _ in samples]
        assert [t - times[n] - 1 for n, t in enumerate(times[1:])] == [m for _, m in samples], name
    assert a.value("s.missed['b/waits']") > 20
    assert a.value("sorted(s.interrupted)") == []
    assert a.value("late.wait(5) and sorted(late.interrupted)") == ["b/live"]
    a.do("loop.recordings.stop('r')")
    with sensorloop.Recording(a.data / "recordings" / "r") as recording:
        assert {c.channel.name: c.count + c.missed for c in recording.summary()} == sent

    b.do("twin.send(b'', N); twin.flush()")
    a.do("twin.send(b'', N)")
    assert [host.value("twins.receive(5).time_ns") for host in (a, b)] == [1, 2]
    assert not a.value("twins.wait(0.3)")
    assert "also on b:20051" in a.run("channels").stdout
    a.do("twin.close()")
    eventually(lambda: a.value("twins.wait(0.1) or sorted(twins.interrupted)") == ["twin"])


def test_a_lost_host_stalls_nobody_and_takes_only_its_own_part(lan, tmp_path):
    network, a, b = lan
    a.do("loop.recordings.start('drive', all_hosts=True); loop.recordings.start('far', 'b/*')")
    b.do("stalled = loop.subscribe('a/*', queue_bytes=1 << 20)")
    for host, name in (a, "a/cam"), (b, "b/cam"):
        host.do(f"beside(send, publisher({name!r}))")
    eventually(lambda: b.value("sent.get('b/cam', 0)") > 20)
    durable = b.value("loop.recordings.flush('drive') and sent['b/cam']") - 20
    network.cut("b")
    b.kill()

    # More than all the queues on the way to that subscriber hold.
    eventually(lambda: a.value("sent['a/cam']") > 500, 60)
    eventually(lambda: not a.is_linked)
    a.do("stop.set(); time.sleep(0.2); loop.recordings.stop('far')")
    assert a.value("loop.recordings.describe('far').interruptions") == 1
    assert "nothing is known of the part on b:20051" in a.run("recordings", "stop", "drive").stdout
    info = json.loads(a.run("info", "drive", "--json").stdout)
    assert info["problem"] == "the part of the host b:20051 is missing"
    assert [(c["name"], c["count"]) for c in info["channels"]] == [
        ("a/cam", a.value("sent['a/cam']"))
    ]
    assert a.run("verify", "drive").returncode == 1
    assert "b:20051 is missing; " in a.run("cut", "drive", "-o", tmp_path / "cut.rec").stderr
    assert a.run("cut", "gathered/drive", "-o", tmp_path / "cut.rec").returncode == 0
    assert "name the others" in a.run("record", "--name", "next", "--all-hosts").stderr
    assert (
        "b:20051 is missing"
        in a.run("recordings", "download", "drive", "-o", tmp_path / "x").stderr
    )

    network.mend("b")
    b.start()
    b.attend()
    eventually(lambda: a.is_linked)
    assert a.run("recordings", "stop", "drive").returncode == 0
    info = json.loads(a.run("info", "drive", "--json").stdout)
    assert [part["present"] for part in info["parts"]] == [True, True]
    assert info["channels"][1]["count"] >= max(durable, 1)
    assert info["crashed"]
    assert info["interruptions"]


def test_a_client_and_a_service_that_lose_each_other_both_let_go(lan):
    network, a, b = lan
    b.do("far = loop.on('a'); held = far.publisher('held', encoding='raw'); s = far.subscribe('x')")
    a.do("loop.recordings.start('big', 'y'); y = publisher('y')")
    a.do("y.send_many([bytes(1 << 20)] * 200, range(200)); y.flush(); loop.recordings.stop('big')")
    b.do(
        "fetch = threading.Thread(target=far.recordings.download, "
        f"args=('big', {str(b.data / 'copy')!r}, lambda _: stop.set() or time.sleep(0.1))); "
        "fetch.start(); stop.wait()"
    )
    network.cut("b")
    eventually(lambda: not b.value("fetch.is_alive()"), 2 * CALL_SILENCE_SECONDS, 0.2)
    assert not (b.data / "copy").exists()
    eventually(lambda: a.value("len(loop.channels().subscribers)") == 0)
    eventually(lambda: a.value("[c.channel.name for c in loop.channels().channels]") == ["y"])


def test_a_host_is_refused_a_name_that_another_has(lan, tmp_path):
    network, a, _ = lan
    with ExitStack() as stack:
        twin = Host(network, "twin", tmp_path, stack, called="b")
        result = twin.run("serve", "bus", "--listen", "0.0.0.0", "--port", 20051)
    assert "10.77.0.3 is called b:20051 already" in result.stderr
    assert a.value("loop.hosts()[1].breaks") == 0
