import pytest

import sensorloop
from sensorloop.formats.importers.walk import BAG_METADATA, _bag_metadata
from sensorloop_osi.rig import read_rig
from sensorloop_preprocess.lens import load_lens
from sensorloop_runtime.config import read_yaml


def chained(first, each, count):
    lines = [f"a{n}: &a{n} " + each.replace("*", f"*a{n - 1}") for n in range(1, count)]
    return "\n".join([f"a0: &a0 {first}", *lines])


HOSTILE = {
    "lists": (chained("[]", "[*, *, *, *]", 40), "repeat more than"),
    "merges": (chained("{k: 1}", "{<<: [*, *, *, *]}", 24), "repeat more than"),
    "text": (f"a: &a {'x' * 9000}\nb: [{'*a, ' * 200}]", "repeat more than"),
    "cycle": ("a: &a [1, *a]", "holds itself"),
    "deep": ("a: " + "[" * 300_000 + "]" * 300_000, "nested too deeply"),
    "deep-by-aliases": (chained("[]", "[*]", 60), "nested too deeply"),
}


@pytest.mark.parametrize(("text", "cause"), HOSTILE.values(), ids=HOSTILE)
def test_a_document_that_would_grow_without_bound_is_refused(tmp_path, text, cause):
    (path := tmp_path / BAG_METADATA).write_text(text + "\nrosbag2_bagfile_information: {a: 1}")
    for read in read_yaml, load_lens:
        with pytest.raises(sensorloop.InvalidError, match=cause):
            read(path)
    assert _bag_metadata(tmp_path) == {}


def test_anchors_merges_and_padded_numbers_mean_what_they_seem_to(tmp_path):
    (path := tmp_path / "rig.yaml").write_text(
        "seed: 010\nsensors:\n- &front {name: 007, range: 050}\n- {<<: *front, name: rear}"
    )
    rig = read_rig(path)
    assert (rig.seed, [(s.name, s.range) for s in rig.sensors]) == (10, [("007", 50), ("rear", 50)])
