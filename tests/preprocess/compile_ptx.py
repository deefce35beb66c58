"""Compiles each formula for a GPU, with the types that the stages give it. It needs no GPU."""

import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

from numba import cuda, typeof

from sensorloop_preprocess.kernels import cuda as gpu
from sensorloop_preprocess.kernels.cpu import Cpu
from sensorloop_preprocess.self_test import results
from sensorloop_preprocess.warm_up import VARIANTS

CAPABILITY = (8, 9)
signatures = set()


class Noting(Cpu):
    def run(self, formula, *arguments):
        signatures.add((formula, typeof((1, 1, arguments)).types))
        return super().run(formula, *arguments)


for trial in VARIANTS:
    list(results(Noting(), trial))
faults = []
device = SimpleNamespace(compute_capability=CAPABILITY)
with patch("numba.cuda.dispatcher.get_current_device", lambda: device):
    for formula, types in sorted(signatures, key=lambda pair: pair[0].__name__):
        kernel = gpu.compiled(formula).py_func
        ptx, _ = cuda.compile_ptx(kernel, types, device=False, fastmath=True, cc=CAPABILITY)
        print(formula.__name__, len(ptx.splitlines()), "lines")
        if found := set(re.findall(r"\S+\.f64|\bcall\b|\.local\b|(?:div|rem)\.[su]64", ptx)):
            faults.append(f"{formula.__name__} has {found}")
sys.exit("\n".join(faults) or None)
