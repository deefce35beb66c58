import json
import tracemalloc

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import sensorloop
from sensorloop import Palette

COLORS = {0: (0, 0, 0), 4: (190, 225, 64), 9: (255, 0, 1)}
PALETTE = Palette(COLORS)
id_images = st.tuples(st.integers(1, 7), st.integers(1, 7)).flatmap(
    lambda shape: st.tuples(*[arrays(np.int64, shape, elements=st.sampled_from(list(COLORS)))] * 2)
)


@given(id_images)
def test_ids_masks_boxes_and_iou_agree_with_plain_numpy(pair):
    a, b = pair
    picture = PALETTE.colorize(a)
    assert picture.tolist() == [[list(COLORS[id_][::-1]) for id_ in row] for row in a]
    assert np.array_equal(PALETTE.ids(picture), a)
    assert {i: m.tolist() for i, m in PALETTE.masks(picture).items()} == {
        i: (a == i).tolist() for i in np.unique(a)
    }
    for id_, box in PALETTE.boxes(picture).items():
        rows, columns = np.nonzero(a == id_)
        assert box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    expected = {
        i: ((a == i) & (b == i)).sum() / ((a == i) | (b == i)).sum() for i in np.union1d(a, b)
    }
    assert PALETTE.iou(picture, PALETTE.colorize(b)) == pytest.approx(expected)


def test_a_colour_outside_the_palette_is_unknown_and_an_id_outside_is_an_error():
    picture = np.array([[(64, 225, 190), (64, 225, 191), (255, 255, 255)]], np.uint8)
    assert PALETTE.ids(picture).tolist() == [[4, -1, -1]]
    assert list(PALETTE.boxes(picture)) == list(PALETTE.iou(picture, picture)) == [4]
    for id_ in -1, 3, 10, 5000:
        with pytest.raises(sensorloop.InvalidError, match=f"the id {id_} is not"):
            PALETTE.colorize(np.array([[0, id_]]))


def test_snapping_1080p_noise_to_256_colours_is_right_and_takes_under_100_mb():
    random = np.random.default_rng(0)
    colors = random.integers(0, 256, (256, 3))
    picture = random.integers(0, 256, (1080, 1920, 3), np.uint8)
    tracemalloc.start()
    snapped = Palette(colors).snap(picture)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100e6
    some, got = picture[::37, ::41].astype(int), snapped[::37, ::41]
    nearest = ((some[..., None, :] - colors[:, ::-1]) ** 2).sum(axis=-1).min(axis=-1)
    assert np.array_equal(((some - got) ** 2).sum(axis=-1), nearest)
    assert (Palette(colors).ids(snapped) >= 0).all()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "0\t[0, 0, 0]\n4\t[190, 225, 64]\n9\t[255, 0, 1]\n"),
        (
            "p.txt",
            "\ufeffV 2\r\nid r g b\r\n\r\n9 (255,0,1)\r\n0 0 0 0 # sky\r\n4;190;225;64\r\n;;;",
        ),
        ("p.json", json.dumps(COLORS)),
        ("p.JSON", '{"0": "#000000", "4": "BEE140", "9": "#ff0001"}'),
        (
            "p",
            json.dumps(
                {
                    "sky": [0, 0, 0],
                    "a": {"ID": 4, "Colour": "#bee140"},
                    "b": {"id": 9, "color": [255, 0, 1]},
                }
            ),
        ),
    ],
)
def test_a_palette_file_as_people_write_it(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    ids = np.array([list(COLORS)])
    assert np.array_equal(Palette.load(tmp_path / name).colorize(ids), PALETTE.colorize(ids))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "", "one or more colours"),
        ("p.txt", "0 [0, 0]\n1 [1, 1, 1]", "line 1"),
        ("p.txt", "0 [0, 0, 0]\n1 [0.5, 1, 1]", "line 2"),
        ("p.txt", "id,B,G,R\n0,1,2,3", "have to be id, R, G, B"),
        ("p.txt", "r,g,b,id\n0,1,2,3", "have to be id, R, G, B"),
        ("p.txt", "[9, 8, 7]  0", "line 1"),
        ("p.txt", "0 [0, 0, 0]\n0 [1, 1, 1]", "id 0 has two colours"),
        ("p.txt", "0 [0, 0, 0]\n7 [0, 0, 0]", "ids 0 and 7 have the same colour"),
        ("p.txt", "0 [0, 0, 256]", "0 to 255"),
        ("p.json", '{"1": [1, 2, 3], "1": [3, 2, 1]}', "two colours"),
        ("p.json", '{"road": "grey"}', "no colour"),
        ("p.json", "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_palette_file_names_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(sensorloop.InvalidError, match=f"{name}: .*{message}"):
        Palette.load(tmp_path / name)


def test_real_palettes_and_real_labels(real_data):
    airsim = Palette.load(real_data / "sim" / "seg_rgbs.txt")
    assert len(airsim) == 256
    assert airsim.colorize(np.array([[1]])).tolist() == [[[6, 108, 153]]]
    comma = Palette(
        [list(bytes.fromhex(c)) for c in ("402020", "ff0000", "808060", "00ff66", "cc00ff")]
    )
    mask = cv2.imread(str(real_data / "driving" / "comma10k" / "masks" / "0000.png"))
    assert np.array_equal(comma.colorize(comma.ids(mask)), mask)
