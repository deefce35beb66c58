import os

import pytest

import sensorloop
from sensorloop_cli.workstation import Owner, init

ME = Owner(os.getuid(), os.getgid())
GATEWAY = "http://127.0.0.1:1"
as_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")


def secrets(state):
    return {path.name: path.read_bytes() for path in (state / "secrets").iterdir()}


def test_secrets_are_made_once_differ_between_hosts_and_are_never_printed(tmp_path, capsys):
    for name in "a", "b":
        init(tmp_path / "data", tmp_path / name, ME, GATEWAY, [])
    first = secrets(tmp_path / "a")
    assert len({*first.values(), *secrets(tmp_path / "b").values()}) == 12
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("a/secrets/*")} == {0o600}
    assert first["grafana-password"].decode() not in capsys.readouterr().out
    init(tmp_path / "data", tmp_path / "a", ME, GATEWAY, ["localhost"])
    assert secrets(tmp_path / "a") == first
    (tmp_path / "a/secrets/grafana-password").write_text("")
    init(tmp_path / "data", tmp_path / "a", ME, GATEWAY, ["Car7.example", "192.0.2.7"])
    changed = {name for name, content in secrets(tmp_path / "a").items() if content != first[name]}
    assert changed == {"grafana-password", "tls.crt", "tls.key"}
    assert len(secrets(tmp_path / "a")["grafana-password"]) == 48


@as_root
def test_a_disk_with_other_files_keeps_its_owners(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (disk / "theirs").touch()
    init(disk, tmp_path / "state", Owner(1234, 1234), GATEWAY, [])
    owners = {path.name: path.stat().st_uid for path in [disk, *disk.iterdir()]}
    assert owners == {"disk": 0, "theirs": 0, "recordings": 1234, "jobs": 1234, "reports": 1234}
    with pytest.raises(sensorloop.Error, match="set SENSORLOOP_UID=1234 and SENSORLOOP_GID=1234"):
        init(disk, tmp_path / "state", Owner(1000, 1000), GATEWAY, [])
    init(tmp_path / "new", tmp_path / "state", Owner(1000, 1000), GATEWAY, [])
    given = [tmp_path / "new", *tmp_path.glob("state/**/*")]
    assert {path.stat().st_uid for path in given} == {1000}
