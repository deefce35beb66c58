"""The CUDA path in Numba's simulator, or with `--gpu` on a GPU."""

import gc
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numba
import numpy as np
import pytest

from sensorloop import Channel, CodecError
from sensorloop.encodings import BAYER_ORDERS
from sensorloop_preprocess import Preprocessor, self_test
from sensorloop_preprocess.kernels import formulas
from sensorloop_preprocess.preprocessor import processor
from tests.preprocess.pictures import CPU, camera, exposed, noisy, psnr, scene, static, worst

pytestmark = pytest.mark.filterwarnings("ignore:Simulator timings")


@pytest.fixture(scope="module")
def real_gpu(request):
    with pytest.MonkeyPatch.context() as patch:
        if not (real := request.config.getoption("--gpu")):
            patch.setenv("NUMBA_ENABLE_CUDASIM", "1")
            numba.core.config.reload_config()
            # It starts a Python thread for each of a block's, with or without a pixel.
            patch.setattr("sensorloop_preprocess.kernels.cuda.BLOCK", (4, 2))
        yield real


@pytest.fixture(scope="module")
def gpu(real_gpu):
    preprocessor = Preprocessor()
    assert preprocessor.status().backend == "cuda", preprocessor.status().detail
    return preprocessor


def test_the_self_test_uses_every_formula():
    used, cpu = set(), processor("cpu")
    run = cpu.run
    cpu.run = lambda formula, *arguments: used.add(formula) or run(formula, *arguments)
    for trial in self_test.TRIALS:
        list(self_test.results(cpu, trial))
    own = {
        f
        for n, f in vars(formulas).items()
        if getattr(f, "__module__", "") == formulas.__name__ and n[0] != "_"
    }
    assert used == own


def test_a_gpu_that_computes_something_else_is_not_taken(real_gpu, monkeypatch):
    from sensorloop_preprocess.kernels.cuda import Cuda

    monkeypatch.setattr(Cuda, "run", lambda _, formula, out, *arguments: out)
    status = Preprocessor().status()
    assert (status.backend, status.reason) == ("cpu", "self_test_failed")
    with pytest.raises(CodecError, match=r"cuda cannot be had: .* is off by up to"):
        Preprocessor("cuda").stream({})


@pytest.mark.parametrize("grey", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "chain",
    [
        {"undistort": {"view": "all"}},
        {"bilateral": {"sigma_range": 25}},
        {"white_balance": {}},
        {"pyramid": {"levels": 1, "laplacian": True}},
        {"resize": {"width": 9, "height": 14, "letterbox": True}},
        {"resize": {"width": 30, "height": 8}},
        {"nv12": True, "tensor": {}},
    ],
    ids=lambda chain: next(iter(chain)),
)
def test_each_stage_is_within_a_level_of_the_cpus(gpu, real_gpu, chain, grey):
    size = (1080, 1918) if real_gpu else (6, 14)
    picture = static(*size) if grey else static(*size, 3)
    picture //= 4 if "bilateral" in chain else 1
    got, expected = (
        on.stream(chain, camera(picture), to_host=True).process(picture) for on in (gpu, CPU)
    )
    assert got.keys() == expected.keys()
    # OpenCV resizes with coarse weights, and is itself up to two levels off.
    assert max(worst(got[name], expected[name]) for name in got) <= 1 + ("resize" in chain)


@pytest.mark.parametrize("order", BAYER_ORDERS)
def test_a_mosaic_gets_the_same_colours_as_on_the_cpu(gpu, order):
    channel = Channel("raw", f"bayer_{order}8", width=6, height=4)
    got, expected = (on.stream({}, channel).process(static(4, 6))["picture"] for on in (gpu, CPU))
    assert worst(got, expected) <= 1


@pytest.mark.parametrize("by", [(2, -3), (-1, 4)])
def test_a_shift_and_an_expansion_to_an_odd_size_are_opencvs(gpu, by):
    def both(on):
        with on.frame():
            picture = on.upload(static(7, 9, 3))
            shifted = on.run(formulas.shift, on.empty((7, 9, 3)), picture, by)
            return on.download(on.run(formulas.expand, on.empty((13, 17, 3)), shifted))

    assert worst(both(processor("cuda")), both(processor("cpu"))) <= 1


def test_a_tensor_stays_on_the_device_and_its_memory_is_used_again_only_when_it_is_dropped(gpu):
    stream = gpu.stream({"temporal": {"alpha": 0.5}, "tensor": {"std": 1 / 255}})
    tensors = [stream.process(np.full((2, 3, 3), 8 * n, np.uint8))["tensor"] for n in (0, 1, 1, 1)]
    assert [round(float(tensor.to_host().mean())) for tensor in tensors] == [0, 4, 6, 7]
    assert list(stream.seconds) == ["upload", "temporal", "tensor", "download"]
    memory = tensors.pop()._array
    gc.collect()
    assert stream.process(np.zeros((2, 3, 3), np.uint8))["tensor"]._array is memory


def test_dlpack_hands_over_the_devices_own_memory(gpu, real_gpu):
    if not real_gpu:
        pytest.skip("the simulator has no device memory")
    from cuda.core.utils import StridedMemoryView
    from numba import cuda

    stream, consumer = gpu.stream({"tensor": {}}), cuda.stream()
    tensor = stream.process(picture := scene())["tensor"]
    address = tensor.__cuda_array_interface__["data"][0]
    view = StridedMemoryView.from_dlpack(tensor, stream_ptr=int(consumer))
    assert (view.ptr, view.shape, view.dtype) == (address, (1, 3, 120, 200), np.float32)
    del tensor, view
    tensor = stream.process(picture)["tensor"]
    assert tensor.__cuda_array_interface__["data"][0] == address
    if find_spec("torch"):
        import torch

        assert worst(torch.from_dlpack(tensor).cpu().numpy(), tensor.to_host()) == 0


def test_four_cameras_at_once_agree_with_the_cpu(gpu, real_gpu):
    if not real_gpu:
        pytest.skip("the simulator runs one kernel at a time, on small pictures")
    from concurrent.futures import ThreadPoolExecutor

    chain = {"hdr": {}, "undistort": {}, "temporal": {"align": True}, "white_balance": {}}

    def quality(seed):
        picture = scene(1920, 1080, seed)
        streams = [on.stream(chain, camera(picture)) for on in (gpu, CPU)]
        for n in range(4):
            frames = [
                noisy(exposed(np.roll(picture, n + k, 1), 2.0 ** (k - 1)), 3, n) for k in range(3)
            ]
            results = [stream.process(*frames)["picture"] for stream in streams]
        return psnr(*results)

    with ThreadPoolExecutor(4) as threads:
        assert min(threads.map(quality, range(4))) > 45


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("numba_cuda"), reason="it needs numba-cuda, from the extra gpu")
def test_every_kernel_compiles_to_ptx_without_double_precision(monkeypatch):
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    script = Path(__file__).with_name("compile_ptx.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
