"""`--gpu` runs this folder against the real PyNvVideoCodec, in place of the stand-in."""

import sys
from pathlib import Path

import pytest

from sensorloop_encoder import Encoder
from sensorloop_runtime.config import EncoderConfig

STAND_IN = Path(__file__).with_name("stand_in")


@pytest.fixture
def real_gpu(request):
    return request.config.getoption("--gpu")


@pytest.fixture
def nvc(real_gpu, monkeypatch):
    """A fresh stand-in with one GPU, for this process and those that it starts."""
    if real_gpu:
        pytest.skip("it needs a GPU that fails on demand")
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN))
    import PyNvVideoCodec

    yield PyNvVideoCodec
    sys.modules.pop("PyNvVideoCodec", None)


@pytest.fixture
def make_encoder(nvc):
    """Makes encoders on the stand-in's GPUs, and checks that they leave no session behind."""
    made = []

    def make(**config):
        made.append(Encoder(EncoderConfig(gpus=list(range(len(nvc.gpus))), **config)))
        for gpu in nvc.gpus:
            gpu.created.clear()
        return made[-1]

    yield make
    for encoder in made:
        encoder.close()
    assert not any(gpu.sessions for gpu in nvc.gpus)


@pytest.fixture
def nvenc(request, real_gpu):
    if not real_gpu:
        yield request.getfixturevalue("make_encoder")(backend="nvenc")
        return
    with Encoder(EncoderConfig(backend="nvenc")) as encoder:
        yield encoder


@pytest.fixture
def software():
    with Encoder(EncoderConfig(backend="software")) as encoder:
        yield encoder


@pytest.fixture(params=["software", "nvenc"])
def encoder(request):
    """Each back end in turn."""
    return request.getfixturevalue(request.param)
