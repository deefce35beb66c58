import re
import tomllib

import pytest
import yaml

from sensorloop.services import PORTS, SERVICES
from tests.deploy.engine import ROOT, resolved

NO_GPU, NETWORK = "deploy/compose.no-gpu.yaml", "deploy/compose.network.yaml"


def with_gpus(services):
    found = {
        n: s.get("deploy", {}).get("resources", {}).get("reservations") for n, s in services.items()
    }
    return {name: wish["devices"][0]["capabilities"] for name, wish in found.items() if wish}


def test_it_has_the_services_of_the_table_and_stops_them_in_its_order():
    services = resolved()
    assert services.keys() == {*SERVICES, *PORTS, "init", "demo"}
    assert resolved(profile="").keys() == services.keys() - {"demo"}
    for name, downstream in zip(SERVICES, [*SERVICES[1:], "redis"], strict=True):
        assert services[name]["command"][:2] == ["serve", name]
        assert services[name]["healthcheck"]["test"] == ["CMD", "sensorloop", "status", name]
        assert downstream in services[name]["depends_on"]


def test_each_port_is_the_tables_and_its_variable_moves_it_everywhere():
    def numbers(services):
        return {int(word) for word in re.findall(r"(?<![\w./])\d{4,5}\b", repr(services))} - {1000}

    assert numbers(resolved(NETWORK)) == {port for port, _ in PORTS.values()}
    moved = {variable: str(20_000 + n) for n, (_, variable) in enumerate(PORTS.values())}
    services = resolved(NETWORK, **moved)
    assert numbers(services) == set(map(int, moved.values()))
    for name, (_, variable) in PORTS.items():
        assert moved[variable] in repr([services[name].get(k) for k in ("command", "environment")])


def test_images_are_pinned_and_only_the_first_step_is_root():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    for name, service in resolved().items():
        assert re.fullmatch(r"[\w/]+:v?\d+\.\d+\.\d+(-alpine)?", service["image"])
        assert "sensorloop" not in service["image"] or service["image"] == f"sensorloop:{version}"
        if name != "init":
            assert (service["user"], service["restart"]) == ("1000:1000", "unless-stopped")
            assert service["healthcheck"]["test"]


@pytest.mark.parametrize("overrides", [(), (NO_GPU,), (NETWORK,), (NO_GPU, NETWORK)])
def test_only_the_network_override_listens_beyond_loopback_and_only_with_a_token_and_tls(overrides):
    services = resolved(*overrides)
    for name, service in services.items():
        assert (service["network_mode"], service.get("ports")) == ("host", None)
        environment = service.get("environment", {})
        guarded = {"SENSORLOOP_LISTEN", "SENSORLOOP_TOKEN_FILE", "SENSORLOOP_TLS_CERT"}
        opened = NETWORK in overrides and name in (*SERVICES, "gateway", "demo")
        assert guarded & environment.keys() == (guarded if opened else set())
    assert "--bind 127.0.0.1" in " ".join(services["redis"]["command"])
    assert "--web.listen-address=127.0.0.1:9090" in services["prometheus"]["command"]
    assert services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"


def test_the_encoder_and_preprocess_get_the_gpu_with_video_unless_overridden():
    gpus = with_gpus(resolved())
    assert gpus.keys() == {"encoder", "preprocess"}
    assert all({"gpu", "compute", "video"} <= set(wanted) for wanted in gpus.values())
    assert not with_gpus(resolved(NO_GPU))


def test_the_data_folder_has_one_path_inside_and_outside():
    for name, service in resolved(SENSORLOOP_DATA="/mnt/my nvme").items():
        if name in (*SERVICES, "init"):
            assert [service["volumes"][0][key] for key in ("source", "target")] == [
                "/mnt/my nvme"
            ] * 2
            # Or a `data` in the configuration would put recordings inside the container.
            assert "--data=/mnt/my nvme" in service["command"]


def test_the_configuration_can_be_named_without_a_folder():
    mount = resolved(SENSORLOOP_CONFIG="mine.yaml")["bus"]["volumes"][-1]
    assert (mount["type"], mount["source"]) == ("bind", str(ROOT / "mine.yaml"))


def test_grafana_opens_the_overview_and_has_no_default_password():
    grafana = resolved()["grafana"]
    mounts = {v["target"]: v["source"] for v in grafana["volumes"]}
    settings = grafana["environment"]
    folder, _, home = settings["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"].rpartition("/")
    assert '"title": "Overview"' in (ROOT / mounts[folder] / home).read_text()

    def provisioned(kind):
        (file,) = (ROOT / mounts[f"/etc/grafana/provisioning/{kind}"]).iterdir()
        return yaml.safe_load(file.read_text())

    (provider,) = provisioned("dashboards")["providers"]
    assert provider["options"]["path"] == folder
    assert {path.stem for path in (ROOT / mounts[folder]).iterdir()} == {"overview", *SERVICES}
    (source,) = provisioned("datasources")["datasources"]
    assert settings[source["url"].removeprefix("$")] == "http://127.0.0.1:9090"
    assert settings["GF_SECURITY_ADMIN_PASSWORD__FILE"] == "/state/secrets/grafana-password"
    assert "GF_SECURITY_ADMIN_PASSWORD" not in settings
