import json

import pytest
from typer.testing import CliRunner

import sensorloop
from sensorloop import Recording, Writer
from sensorloop.job import as_job
from sensorloop_cli.doctor import command, disk, kernel
from sensorloop_cli.doctor.finding import Patient
from sensorloop_cli.main import app
from sensorloop_runtime.config import Settings, load_settings
from tests.processes import eventually, failure
from tests.rec import spec_reader
from tests.rec.drives import MS, drive, everything, flip


@pytest.fixture(autouse=True)
def _place(bus, tmp_path, monkeypatch):
    monkeypatch.setenv("SENSORLOOP_ADDRESS", bus.address)
    monkeypatch.chdir(tmp_path)


def said(line):
    """In this process, which spares each command the interpreter's start."""
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def reported(line):
    return json.loads(said(f"{line} --json"))


def refused(line, message):
    with pytest.raises(sensorloop.Error, match=message):
        said(line)


@pytest.fixture
def source(tmp_path):
    with Writer(tmp_path / "a.rec") as out:
        out.relate_clock("internal", time_ns=0, host_ns=10**18)
        out.mark("brake", host_time_ns=10**18 + 25 * MS, by="\x1b[2J")
        drive(out, lambda n: n % 10 or out.flush())
    return tmp_path / "a.rec"


def test_the_life_of_a_recording(client, service, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    said("record wheel --name lap --tag car=7 --tag wet --compress --ring 60 --detach")
    with client.publisher("wheel", encoding="raw") as wheel:
        wheel.send_many([b"a", b"bc"], times_ns=[0, 10**8])
    (tmp_path / "car.json").write_text("{}")
    said("recordings attach lap car.json")
    saved = reported("recordings mark lap skid name=left")["recording"]
    eventually(lambda: "lap: 2 samples, 2 on the disk" in said("recordings status"))
    assert reported("recordings status")["flush_seconds"] == 0.5
    assert reported("recordings stop lap")["samples"] == 2
    said(f"recordings tag {saved} keep --remove wet")
    assert [info["name"] for info in reported("recordings --tag car=7 --tag keep")] == [saved]
    assert "car=7, wet" in said("recordings")
    described = reported(f"recordings describe {saved}")
    assert described["marks"][0]["details"] == {"name": "left"}
    assert described["attachments"] == [
        {"name": "car.json", "media_type": "application/json", "bytes": 2}
    ]
    said(f"recordings download {saved} -o copy")
    assert reported("info copy") == described | {"name": "copy", "path": "copy"}
    refused("recordings download lap -o copy", "--force")
    said("recordings download lap -o copy --force")
    assert reported("info copy")["seals"] == reported("recordings describe lap")["seals"]
    said("recordings delete lap")
    assert "no recording 'lap'" in failure("recordings", "download", "lap")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["car.json", "copy"]


def test_info_is_a_table_and_users_text_stays_text(source):
    lines = [line.split() for line in said("info a.rec").splitlines()]
    assert lines[0][:3] == ["a.rec:", "81", "samples,"]
    assert ["imu", "raw", "internal", "40", "2", "0.04", "1000.0", "3.1", "kB"] in lines
    assert lines[-1] == ["brake", "0.025", "2001-09-09T01:46:40+00:00", '{"by":', '"\\u001b[2J"}']


def test_cut_and_merge_by_seconds_by_a_mark_and_with_a_key(source, tmp_path):
    said("keygen key")
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    refused("keygen key", "exists already")
    assert (
        reported("cut a.rec --channel imu -o b.rec --mark brake --start -0.002 --end 0.001")[
            "samples"
        ]
        == 3
    )
    assert [s.time_ns // MS for s in Recording("b.rec").samples()] == [23, 24, 25]
    refused("cut a.rec -o b.rec", "--force")
    refused("cut a.rec -o a.rec --force", "would change a.rec")
    refused("cut a.rec -o c.rec --mark skid --end 1", "no mark 'skid'")
    said("cut a.rec -o b.rec --force --end 0.013")
    said(f"cut a.rec -o c.rec --start-ns {13 * MS} --encrypt --key-file key")
    assert "1 marks, behind the key" in said("info c.rec")
    assert "there is no key" in failure("merge", "b.rec", "c.rec", "-o", "d.rec")
    said("merge c.rec b.rec -o d.rec --key-file key --no-encrypt --compress")
    assert everything("d.rec") == everything(source)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "b", "c", "d", "key"]


def test_recover_reports_what_was_lost_and_leaves_its_source(source):
    assert "nothing was damaged" in said("recover a.rec -o sound.rec")
    block = [b for b in spec_reader.blocks(source.read_bytes()) if b[1:3] == (2, 1)][-1]
    flip(source, block[0] + 30)
    damaged = source.read_bytes()
    lines = said("recover a.rec -o b.rec").splitlines()
    assert f"bytes {block[0]} to" in lines[1]
    assert lines[-1].split() == ["imu", "10", str(30 * MS), str(39 * MS)]
    report = reported("recover a.rec -o c.rec")
    assert (report["samples"], report["counted"], report["lost"][0]["count"]) == (71, True, 10)
    assert (reported("verify b.rec")["ok"], source.read_bytes()) == (True, damaged)
    refused(f"recover {__file__} -o d.rec", "not an ADAS-REC file")


def test_doctor_tries_the_disk_leaves_nothing_and_fails_where_it_is_too_slow(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "CHECKS", command.CHECKS[-7:-1])
    monkeypatch.setattr(disk, "_IN_MEMORY", ())
    findings = reported("doctor --data not/there --seconds 0.05")
    checks = {"free space", "mount", "disk speed", "irqbalance", "isolated CPUs", "PREEMPT_RT"}
    assert {finding["check"] for finding in findings} == checks
    assert all(bool(finding["cure"]) == (finding["verdict"] != "ok") for finding in findings)
    refused("doctor --data . --seconds 0.05 --need 1000", "a problem with: disk speed")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tuned", [False, True])
def test_doctor_reads_the_kernels_files(tmp_path, tuned):
    options = "rw,noatime" if tuned else "rw,nobarrier"
    files = {
        "proc/mounts": f"a / btrfs rw 0 0\nb /my\\040disk ext4 {options} 0 0\nx /my tmpfs rw 0 0",
        "proc/812/comm": "chronyd\n" if tuned else "irqbalance\n",
        "proc/sys/kernel/version": "#1 SMP " + ("PREEMPT_RT" if tuned else "PREEMPT_DYNAMIC"),
        "sys/devices/system/cpu/isolated": "2-4,7\n" if tuned else "\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    patient = Patient(Settings(data="/my disk/drives", recorder={"cpus": [3, 7]}), root=tmp_path)
    checks = disk.mount_options, kernel.irqbalance, kernel.isolated_cpus, kernel.preemption
    verdicts = [finding.verdict for check in checks for finding in check(patient)]
    assert verdicts == (["ok"] * 4 if tuned else ["ok", "problem", "advice", "advice", "advice"])
    (clock,) = kernel.clock(patient)
    assert (clock.verdict, "no source is verified" in clock.detail) == ("advice", True)


def test_a_misspelt_setting_of_the_recorder_names_the_right_ones(tmp_path):
    (tmp_path / "c.yaml").write_text("recorder: {retention: {days: 3}}")
    with pytest.raises(sensorloop.InvalidError, match="no such setting; there are max_days"):
        load_settings(tmp_path / "c.yaml")


def test_tags_as_people_type_them(tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "jobs: [{name: a, record: {tags: {car: 7, keep: }}}]"
    )
    assert as_job(load_settings(config).jobs[0]).record.tags == {"car": "7", "keep": ""}
    config.write_text("jobs: [{name: a, record: {tags: {version: 1.10}}}]")
    with pytest.raises(sensorloop.InvalidError, match="'version' is text; put its value in quotes"):
        load_settings(config)


def test_a_download_never_removes_recordings_that_it_does_not_replace(client, service, source):
    client.recordings.writer("beside").close()
    for force in "", "--force":
        refused(f"recordings download beside -o . {force}", r"another recording, a\.rec")
    assert list(source.parent.glob("*.rec")) == [source]
    assert (service.recordings / "beside").is_dir()
