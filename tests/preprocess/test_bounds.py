"""The CPU's kernels on arrays that touch pages which must not be read or written."""

import ctypes
import math
import mmap
import subprocess
import sys
from itertools import product

import numpy as np
import pytest

from sensorloop.encodings import BAYER
from sensorloop_preprocess import self_test
from sensorloop_preprocess.kernels.cpu import Cpu


class Fenced(Cpu):
    def __init__(self, at_end):
        super().__init__()
        self._at_end = at_end

    def empty(self, shape, dtype=np.uint8):
        size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, (size // page + 3) * page), np.uint8)
        for fence in memory[:page], memory[-page:]:
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
        inside = memory[page:-page]
        return (inside[-size:] if self._at_end else inside[:size]).view(dtype).reshape(shape)

    def constant(self, values):
        array = self.empty(values.shape, values.dtype)
        array[...] = values
        return array


@pytest.mark.slow
def test_no_kernel_goes_beyond_its_arrays():
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    sizes = (8, 4), (9, 5), (15, 7), (17, 5), (34, 6)
    for (width, height), at_end, trial in product(sizes, (False, True), self_test.TRIALS):
        if width % 2 and trial[0] in BAYER:
            continue
        self_test.WIDTH, self_test.HEIGHT = width, height
        fenced, plain = (self_test.results(on, trial) for on in (Fenced(at_end), Cpu()))
        for (_, got), (_, expected) in zip(fenced, plain, strict=True):
            assert np.array_equal(got, expected)
