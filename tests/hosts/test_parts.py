"""Reading the parts of several hosts as one, whatever their clocks say."""

import pytest

from sensorloop import NotFoundError, Recording, Writer
from sensorloop.bus.gathering import at_hand
from sensorloop.rec import parts
from sensorloop.rec.verify import verify
from tests.processes import failure, run

SECOND, MS = 10**9, 10**6
NOON = 1_800_000_000 * SECOND


def write(folder, host, ahead_ns, zero_ns, clock="internal", **fields):
    """Ten samples, 20 ms apart; b's lie between a's. Its host's clock is `ahead_ns` of a's."""
    late_ns = 10 * MS * (host == "b:1")
    with Writer(folder / f"{parts.file_prefix(host)}000000.rec") as out:
        out.tag(parts.tags_for({"a:1": 0, "b:1": ahead_ns}, host, "id"))
        out.relate_clock(clock, zero_ns + late_ns, NOON + late_ns + ahead_ns * (host == "b:1"))
        times = [zero_ns + late_ns + 20 * MS * n for n in range(10)]
        out.channel(host[0], encoding="raw", clock=clock, **fields).send_many([b""] * 10, times)
        out.place_mark(host, {}, NOON, (clock, times[0]))


@pytest.mark.parametrize(
    ("ahead_ns", "a_zero", "b_zero", "fields"),
    [
        pytest.param(0, 5 * SECOND, 86_400 * SECOND, {}, id="each counts from its boot"),
        pytest.param(3600 * SECOND, 5 * SECOND, 0, {}, id="and its time of day is wrong"),
        pytest.param(70 * MS, NOON, NOON + 70 * MS, {}, id="each stamps its time of day"),
        pytest.param(3600 * SECOND, 0, 0, {"clock": "gps"}, id="both have GPS"),
    ],
)
def test_the_parts_clocks_are_put_onto_the_first_hosts(tmp_path, ahead_ns, a_zero, b_zero, fields):
    (folder := tmp_path / "whole").mkdir()
    write(folder, "a:1", ahead_ns, a_zero, **fields)
    write(folder, "b:1", ahead_ns, b_zero, **fields)
    expected = [("ab"[n % 2], a_zero + 10 * MS * n) for n in range(20)]
    with Recording(folder) as whole:
        assert [(s.channel, s.time_ns) for s in whole.samples()] == expected
        window = whole.samples(start_ns=a_zero + 50 * MS, end_ns=a_zero + 80 * MS)
        assert [(s.channel, s.time_ns) for s in window] == expected[5:8]
        assert whole.span() == (a_zero, a_zero + 190 * MS)
        assert [mark.time_ns - a_zero for mark in whole.marks] == [0, 10 * MS]
        assert (whole.tags, whole.missing_parts, whole.interruptions()) == ({}, [], [])
    assert run("cut", folder, "-o", tmp_path / "one.rec").returncode == 0
    with Recording(tmp_path / "one.rec") as copy:
        assert [(s.channel, s.time_ns) for s in copy.samples()] == expected


def test_what_is_derived_from_another_hosts_channel_keeps_its_times(tmp_path):
    write(tmp_path, "a:1", 0, 5 * SECOND)
    write(tmp_path, "b:1", 0, 0, source="a")
    with Recording(tmp_path) as whole:
        assert next(whole.samples("b")).time_ns == 10 * MS


def test_a_folder_says_which_part_it_lacks(tmp_path):
    write(tmp_path, "b:1", SECOND, 0)
    with Recording(tmp_path) as part:
        assert (part.missing_parts, len(part.interruptions())) == (["a:1"], 1)
        assert next(part.samples()).time_ns == 10 * MS
    assert "incomplete: the part of the host a:1 is missing" in run("info", tmp_path).stdout
    assert "the part of the host a:1 is missing" in failure("verify", tmp_path)


def test_without_services_a_name_stands_for_all_parts_or_is_refused(tmp_path):
    own, gathered = tmp_path / "recordings/drive", tmp_path / "gathered/drive"
    for folder in own, gathered:
        folder.mkdir(parents=True)
        write(folder, "a:1", 0, 0)
    with pytest.raises(NotFoundError, match=r"b:1 is missing; .*recordings/drive has the rest"):
        at_hand(tmp_path, "drive")
    assert at_hand(tmp_path, "drive", incomplete=True) == own
    assert "b:1 is missing" in verify(gathered).problems[0].message
    write(gathered, "b:1", 0, 0)
    assert at_hand(tmp_path, "drive") == gathered
    assert not verify(gathered).problems
