import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import yaml

from sensorloop import Recording
from sensorloop_runtime.config import load_settings
from tests.processes import COMMAND, eventually, program, started

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "clients" / "examples"


def code_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_examples_cannot_tell_a_replay_from_a_live_run(cluster, monkeypatch):
    monkeypatch.setenv("SENSORLOOP_ADDRESS", cluster.address)

    def outputs(feed):
        with (
            started(sys.executable, EXAMPLES / "join_camera_and_imu.py") as joining,
            started(sys.executable, EXAMPLES / "subscribe_asyncio.py") as averaging,
        ):
            eventually(lambda: sum(not s.start.job for s in cluster.channels().subscribers) == 2)
            feed()
            return joining.communicate()[0], averaging.communicate()[0]

    cluster.jobs.create({"name": "example", "record": {}})
    live = outputs(lambda: subprocess.check_call([sys.executable, EXAMPLES / "publish_camera.py"]))
    cluster.jobs.stop("example")
    assert live[0].splitlines() == [f"{n} (480, 640, 3) 9.81 m/s²" for n in range(30)]
    assert len(live[1].splitlines()) == 30
    replay = {"name": "again", "replay": {"recording": "example", "rate": 5}}
    assert outputs(lambda: cluster.jobs.create(replay)) == live


def test_the_readmes_program_runs(cluster, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("SENSORLOOP_ADDRESS", cluster.address)
    monkeypatch.chdir(tmp_path)
    (program,) = code_in("README.md", "python")
    Path("readme.py").write_text(program)
    runpy.run_path("readme.py")
    assert capsys.readouterr().out == "front/image 0 (1080, 1920, 3)\nimu 5 b'reading'\n"


def test_the_documented_configuration_starts_its_jobs(cluster, tmp_path):
    (text,) = code_in("docs/configuration.md", "yaml")
    (tmp_path / "c.yaml").write_text(text)
    started_jobs = [cluster.jobs.create(job) for job in load_settings(tmp_path / "c.yaml").jobs]
    assert [s.job.name for s in started_jobs] == [j["name"] for j in yaml.safe_load(text)["jobs"]]


def test_a_client_that_is_not_python_records_a_sample(cluster, up, monkeypatch):
    program("jq")
    monkeypatch.setenv("SENSORLOOP_ADDRESS", cluster.address)
    monkeypatch.setenv("PATH", str(Path(COMMAND).parent), prepend=":")
    said = subprocess.run(
        [EXAMPLES / "call_with_buf.sh"], check=True, stdout=subprocess.PIPE
    ).stdout
    assert json.loads(said) == {"greeting": {"samples": "1", "payloadBytes": "5"}}
    with Recording(up.data / "recordings" / "from-buf") as rec:
        assert [(s.time_ns, bytes(s.payload)) for s in rec.samples()] == [(1000, b"hello")]


def test_the_reference_has_every_method():
    reference = (ROOT / "docs/api.md").read_text()
    protos = "".join(path.read_text() for path in ROOT.glob("protos/sensorloop/v1/*.proto"))
    listed = re.findall(r"^\| `(\w+)` \| (?:unary|streams)", reference, re.MULTILINE)
    assert sorted(listed) == sorted(re.findall(r"rpc (\w+)\(", protos))
