import subprocess
import sys

PROGRAM = """
import sys
import numpy as np
from sensorloop.kernel import kernel

@kernel
def total(values):
    return values[1] + values[2] + values[3]

@kernel
def halved(value):
    return value / 2

print(total(np.arange(4.0)), "numba.np.random.legacy" in sys.modules)
if sys.argv[1:]:
    print(halved(3))
"""


def test_a_kept_kernel_loads_without_the_compiler_which_still_works_afterwards(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    first, second = (
        subprocess.check_output([sys.executable, path, *more], text=True) for more in ([], ["x"])
    )
    assert first.split() == ["6.0", "True"]
    assert second.split() == ["6.0", "False", "1.5"]
