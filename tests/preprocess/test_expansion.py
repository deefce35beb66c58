import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensorloop_preprocess.kernels.expansion import expand_colour


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@given(height=st.integers(3, 40), width=st.integers(3, 90), extreme=st.booleans())
def test_a_colour_picture_expands_exactly_as_in_opencv(dtype, height, width, extreme):
    most, shape = np.iinfo(dtype).max, ((height + 1) // 2, (width + 1) // 2, 3)
    picture = np.random.default_rng(width).integers(
        most - 1 if extreme else 0, most + 1, shape, dtype
    )
    expand_colour(out := np.empty((height, width, 3), dtype), picture)
    assert np.array_equal(out, cv2.pyrUp(picture, dstsize=(width, height)))
