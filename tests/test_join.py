import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sensorloop
from tests.processes import take

times = st.lists(st.integers(0, 60), max_size=25)


def expected(leads, others, max_age):
    """By brute force: (time, sequence) of the partner of each lead."""
    numbered = [(time_ns, sequence) for sequence, time_ns in enumerate(others)]
    return [max((o for o in numbered if 0 <= t - o[0] <= max_age), default=None) for t in leads]


def partners(joined, name):
    return [(o.time_ns, o.sequence) if (o := j.others[name]) else None for j in joined]


@given(times, times, times, st.integers(0, 20), st.none() | st.integers(0, 60))
def test_a_recorded_join_agrees_with_brute_force(tmp_path, leads, a, b, max_age, start):
    with sensorloop.Writer(tmp_path / "j.rec", seal=False, overwrite=True) as out:
        for name, stamps in ("lead", leads), ("a", a), ("b", b):
            out.channel(name, encoding="raw").send_many([b""] * len(stamps), times_ns=stamps)
    with sensorloop.Recording(tmp_path / "j.rec") as rec:
        joined = list(rec.join("lead", ["a", "b"], max_age_ns=max_age, start_ns=start))
    leads = sorted(t for t in leads if t >= (start or 0))
    assert [j.lead.time_ns for j in joined] == leads
    assert partners(joined, "a") == expected(leads, a, max_age)
    assert partners(joined, "b") == expected(leads, b, max_age)


@pytest.mark.parametrize("first", ["lead", "other"])
def test_a_live_join_does_not_depend_on_which_channel_arrives_first(loop, first):
    stamps = {"lead": np.arange(0, 1000, 33), "other": np.r_[5:400:10, 700:1100:10]}
    joined = loop.join("lead", "other", max_age_ns=25, wait=30)
    for name in sorted(stamps, key=first.__ne__):
        publisher = loop.publisher(name, encoding="raw")
        publisher.send_many([b""] * len(stamps[name]), times_ns=stamps[name])
    found = partners(take(joined, len(stamps["lead"])), "other")
    assert found == expected(stamps["lead"], stamps["other"], 25)
    assert None in found[1:]


def test_a_silent_channel_delays_the_lead_only_for_the_wait(loop):
    joined = loop.join("lead", ["slow", "absent"], max_age_ns=100, wait=0.02)
    loop.publisher("slow", encoding="raw").send(b"", time_ns=1)
    loop.publisher("lead", encoding="raw").send(b"", time_ns=50)
    ((_, others),) = take(joined, 1)
    assert (others["slow"].time_ns, others["absent"]) == (1, None)


def test_mixed_clocks_are_an_error(loop, tmp_path):
    message = "(gps.*simulation|simulation.*gps) clock"
    early = loop.join("camera", ["gnss"], max_age_ns=1)
    with sensorloop.Writer(tmp_path / "j.rec") as out:
        for make in loop.publisher, out.channel:
            make("camera", encoding="raw", clock="simulation").send(b"", time_ns=0)
            make("gnss", encoding="raw", clock="gps").send(b"", time_ns=0)
    with pytest.raises(sensorloop.InvalidError, match=message):
        take(early, 1)
    for source in loop, sensorloop.Recording(tmp_path / "j.rec"):
        with pytest.raises(sensorloop.InvalidError, match=message):
            source.join("camera", ["gnss"], max_age_ns=1)


@pytest.mark.parametrize("first", ["lead", "other"])
def test_a_second_run_is_never_paired_with_the_first(loop, first):
    joined = loop.join("lead", "other", max_age_ns=25, wait=30)
    stamps = {"lead": range(10, 200, 20), "other": range(5, 220, 10)}
    for run in b"A", b"B":
        for name in sorted(stamps, key=first.__ne__):
            with loop.publisher(name, encoding="raw") as publisher:
                publisher.send_many([run] * len(stamps[name]), times_ns=stamps[name])
    for lead, others in take(joined, 20):
        partner = others["other"]
        assert (partner.payload, partner.time_ns) == (lead.payload, lead.time_ns - 5)


def test_a_lead_that_is_too_far_behind_is_an_error(loop, monkeypatch):
    monkeypatch.setattr("sensorloop.join.MAX_HISTORY_BYTES", 1000)
    joined = loop.join("lead", "other", max_age_ns=0)
    for name in "other", "lead":
        loop.publisher(name, encoding="raw").send_many([b""] * 20, times_ns=range(20))
    with pytest.raises(sensorloop.LimitError, match="behind other"):
        take(joined, 1)
