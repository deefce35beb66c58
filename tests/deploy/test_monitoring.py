import http.client
import json
import math
import re
import subprocess
from contextlib import closing, suppress
from urllib.parse import urlencode

import psutil
import pytest
import yaml
from prometheus_client import CollectorRegistry, Histogram

import sensorloop
from sensorloop_runtime.metrics import MAX_LABEL_SETS, Bounded
from tests.deploy.engine import ROOT, Stack
from tests.encoder.conftest import STAND_IN
from tests.processes import eventually, program

RULES = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())["groups"][0]["rules"]
QUERIES = {
    target["expr"].replace("$__rate_interval", "20s")
    for path in ROOT.glob("deploy/grafana/dashboards/*.json")
    for panel in json.loads(path.read_text())["panels"]
    for target in panel["targets"]
}


def test_each_alert_fires_when_it_should_and_only_then():
    cases = ROOT / "tests/deploy/alerts.yaml"
    result = subprocess.run([program("promtool"), "test", "rules", cases], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    tests = [
        t for case in yaml.safe_load(cases.read_text())["tests"] for t in case["alert_rule_test"]
    ]
    assert {t["alertname"] for t in tests if "exp_alerts" in t} == {rule["alert"] for rule in RULES}


def test_a_metric_has_a_bounded_number_of_label_sets_which_keep_their_places():
    registry = CollectorRegistry()
    seconds, bounded = Histogram("s", "", ["channel"], registry=registry), Bounded(registry)

    def collect():
        family, *_, omitted = bounded.collect()
        return {s.labels["channel"] for s in family.samples}, omitted.samples[0].value

    for n in range(MAX_LABEL_SETS + 2):
        seconds.labels(n)
    first = set(map(str, range(MAX_LABEL_SETS)))
    assert collect() == (first, 2)
    seconds.remove(0)
    assert collect() == (first - {"0"} | {str(MAX_LABEL_SETS)}, 1)
    seconds.labels(0)
    assert collect() == (first - {"0"} | {str(MAX_LABEL_SETS)}, 2)


def ask(stack, path, **query):
    link = http.client.HTTPConnection("127.0.0.1", stack.ports["prometheus"])
    with suppress(ConnectionError, json.JSONDecodeError), closing(link):
        link.request("GET", f"/api/v1/{path}?{urlencode(query)}")
        answer = json.load(link.getresponse())
        assert answer["status"] == "success", answer
        return answer["data"]
    return None


def has_data(stack, query):
    data = ask(stack, "query", query=query)
    return data and any(math.isfinite(float(row["value"][1])) for row in data["result"])


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_under_the_demo_every_container_is_healthy_and_every_panel_has_data(tmp_path):
    """With the network's token and TLS, which Prometheus has to get through, kept to loopback."""
    (tmp_path / "c.yaml").write_text("encoder: {gpus: [0]}")
    environment = {"PYTHONPATH": str(STAND_IN), "SENSORLOOP_LISTEN": "127.0.0.1"}
    overrides = "deploy/compose.network.yaml"
    stack = Stack(
        tmp_path, overrides, environment=environment, SENSORLOOP_CONFIG=str(tmp_path / "c.yaml")
    )
    with stack:
        empty = set(QUERIES)

        def all_have_data():
            empty.difference_update([query for query in empty if has_data(stack, query)])
            return not empty

        with suppress(AssertionError):
            eventually(all_have_data, 120, pause=1)
        assert not empty, stack.log.read_text()
        for name in stack.services.keys() - {"init"}:
            assert stack.is_healthy(name), name

        exported = set(ask(stack, "label/__name__/values"))
        assert set(re.findall(r"(?:sensorloop|process)_\w+", repr(RULES))) <= exported
        (group,) = ask(stack, "rules")["groups"]
        assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)
        documented = (ROOT / "docs/metrics.md").read_text()
        ours = {name for name in exported if name.startswith("sensorloop_")}
        for name in {re.sub("^sensorloop_|_(bucket|sum|count)$", "", name) for name in ours}:
            assert f"`{name}`" in documented

        running = [psutil.Process(p.pid) for p in stack.processes.values() if p.poll() is None]
        listening = {
            c.laddr.ip for p in running for c in p.net_connections() if c.status == "LISTEN"
        }
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        secrets = stack.state / "secrets"
        access = {"token": (secrets / "token").read_text(), "ca_file": secrets / "tls.crt"}
        with sensorloop.connect(f"localhost:{stack.ports['bus']}", **access) as loop:
            assert loop.encoder_status().backend.name == "nvenc"
        stack.processes["redis"].kill()
        assert not stack.is_healthy("redis")
    log = stack.log.read_text()
    assert "Traceback" not in log
    assert not any((secrets / name).read_text() in log for name in ("token", "redis-password"))
    assert not list(stack.data.glob("recordings/*"))
