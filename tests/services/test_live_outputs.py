import numpy as np

from tests.processes import PATIENCE


def test_a_stalled_subscriber_of_a_live_cameras_tensor_costs_no_other_a_sample(cluster):
    cluster.jobs.create({"name": "t", "preprocess": {"channels": ["cam"], "chain": {"tensor": {}}}})
    stalled = cluster.subscribe("cam/*", queue_bytes=5 << 20)
    healthy = cluster.subscribe("cam/*")
    camera = cluster.publisher("cam", encoding="bgr8", width=640, height=480, live=True)
    for number in range(20):
        camera.send(np.zeros((480, 640, 3), np.uint8), number)
        # The first waits for the kernels to be compiled.
        sample = healthy.receive(PATIENCE if number else 4 * PATIENCE)
        assert (sample.sequence, sample.missed) == (number, 0)
    stalled.receive(PATIENCE)
    assert not stalled.wait(1)
    assert stalled.missed.total() == 19
