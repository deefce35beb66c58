import copy
import re
import subprocess
import sys
import textwrap

import kubernetes_validate
import pytest
import yaml

import sensorloop
from sensorloop.services import PORTS, SERVICES
from sensorloop_cli.cluster import DEFAULT_DRAIN_SECONDS, DRAIN_SECONDS
from tests.deploy.engine import ROOT
from tests.deploy.kubelet import Cluster, pod_of, rendered
from tests.hosts.network import Network
from tests.processes import PATIENCE, eventually, program

MANIFESTS = ROOT / "deploy/kubernetes"
BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
CLIENT = """
    import sensorloop

    with (
        sensorloop.connect() as first,
        sensorloop.connect("host-1.hosts.sensorloop.svc:50051") as second,
    ):
        first.recordings.start("across", ["imu"])
        samples = first.subscribe("imu")
        imu, time_ns = second.publisher("imu", encoding="raw"), 0
        while True:
            imu.send(b"from the second", time_ns := time_ns + 1)
            try:
                print(bytes(samples.receive(0.2).payload).decode())
                break
            except sensorloop.WaitError:
                assert time_ns < 300
    """


@pytest.fixture(scope="module")
def base():
    return rendered(MANIFESTS / "base")


@pytest.fixture(scope="module")
def as_documented(tmp_path_factory):
    """Its folder, and its objects."""
    folder = tmp_path_factory.mktemp("kubernetes")
    program("openssl")
    subprocess.run(["sh", "-ec", BLOCKS[0]], cwd=folder, check=True, capture_output=True)
    (folder / "sensorloop").symlink_to(ROOT)
    (folder / "kustomization.yaml").write_text(BLOCKS[1])
    return folder, rendered(folder)


def container_of(objects):
    (container,) = pod_of(objects["StatefulSet", "host"])["containers"]
    return container


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.28", "1.37"])
def test_all_objects_fit_the_strict_schemas(base, as_documented, version):
    for objects in base, rendered(MANIFESTS / "no-gpu"), as_documented[1]:
        for each in objects.values():
            assert kubernetes_validate.validate(each, version, strict=True) == version
    misspelt = copy.deepcopy(base)
    container_of(misspelt)["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt["StatefulSet", "host"], version, strict=True)


def test_ports_images_and_the_time_to_drain_are_those_of_the_services(base):
    container, ports = container_of(base), {name: PORTS[name][0] for name in ("bus", "gateway")}
    environment = {each["name"]: each.get("value") for each in container["env"]}
    assert {port["name"]: port["containerPort"] for port in container["ports"]} == ports
    assert {name: int(environment[PORTS[name][1]]) for name in ports} == ports
    assert {p["targetPort"]: p["port"] for p in base["Service", "hosts"]["spec"]["ports"]} == ports
    (port,) = base["Service", "redis"]["spec"]["ports"]
    assert environment["SENSORLOOP_REDIS"] == f"redis:{port['port']}"
    assert container["image"] == f"sensorloop:{sensorloop.__version__}"
    (redis,) = pod_of(base["Deployment", "redis"])["containers"]
    assert f"image: {redis['image']}\n" in (ROOT / "compose.yaml").read_text()
    drain = sum(DRAIN_SECONDS.get(name, DEFAULT_DRAIN_SECONDS) for name in SERVICES)
    assert pod_of(base["StatefulSet", "host"])["terminationGracePeriodSeconds"] > drain
    settings = yaml.safe_load(base["ConfigMap", "settings"]["data"]["sensorloop.yaml"])
    memory_mib = 1024 * int(container["resources"]["requests"]["memory"].removesuffix("Gi"))
    assert memory_mib >= 2 * settings["shared_memory_mib"]


def test_selectors_find_their_own_pods_alone_and_none_of_those_is_root(base):
    workloads = {"hosts": base["StatefulSet", "host"], "redis": base["Deployment", "redis"]}
    labels = {name: w["spec"]["template"]["metadata"]["labels"] for name, w in workloads.items()}
    for name, workload in workloads.items():
        for selector in (
            workload["spec"]["selector"]["matchLabels"],
            base["Service", name]["spec"]["selector"],
            base["NetworkPolicy", name]["spec"]["podSelector"]["matchLabels"],
        ):
            assert [n for n, own in labels.items() if selector.items() <= own.items()] == [name]
        assert pod_of(workload)["securityContext"]["runAsNonRoot"]
    assert not [kind for kind, _ in base if kind == "Secret"]


def test_the_overlay_takes_the_gpu_away_and_nothing_else(base):
    expected = copy.deepcopy(base)
    container = container_of(expected)
    assert container["resources"].pop("limits") == {"nvidia.com/gpu": 1}
    assert "video" in container["env"].pop()["value"].split(",")
    del pod_of(expected["StatefulSet", "host"])["tolerations"]
    assert rendered(MANIFESTS / "no-gpu") == expected


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_pods_start_pass_their_probes_find_each_other_and_drain(as_documented):
    def hosts_in_redis():
        command = "sensorloop", "status", "--all-hosts"
        said = cluster.execute("host-1", command, stdout=subprocess.PIPE).communicate()[0]
        return set(re.findall(r"host-\d", said))

    program("redis-server")
    folder, objects = as_documented
    hosts = "host-0", "host-1"
    with Network() as network, Cluster(objects, network, folder) as cluster:
        assert not cluster.passes("host-0", "livenessProbe")
        assert not cluster.passes("redis", "readinessProbe")
        # In any order.
        for name in *hosts, "redis":
            cluster.start(name)
        for name in hosts:
            eventually(lambda name=name: cluster.passes(name, "startupProbe"), 100)
        for name in *hosts, "redis":
            assert cluster.passes(name, "readinessProbe"), cluster.log.read_text()
            assert cluster.passes(name, "livenessProbe")
        stranger = cluster.run(
            "client", ["redis-cli", "-h", "redis", "ping"], {}, stdout=subprocess.PIPE
        )
        assert "NOAUTH" in stranger.communicate()[0]

        cluster.processes["redis"].terminate()
        assert cluster.processes["redis"].wait(PATIENCE) == 0
        cluster.start("redis")
        eventually(lambda: hosts_in_redis() == set(hosts), 60)

        exports = dict(re.findall(r"(\w+)=(\S+)", BLOCKS[3]))
        command = sys.executable, "-Pc", textwrap.dedent(CLIENT)
        client = cluster.run("client", command, exports, stdout=subprocess.PIPE)
        assert client.communicate(timeout=100)[0] == "from the second\n", cluster.log.read_text()

        for name in hosts:
            cluster.processes[name].terminate()
        assert [cluster.processes[name].wait(60) for name in hosts] == [0, 0]
    with sensorloop.Recording(cluster.volume("host-0", "data") / "recordings/across") as recording:
        assert {bytes(sample.payload) for sample in recording.samples()} == {b"from the second"}
        assert all(any(header.seal) for header in recording.headers)
