import pytest

import sensorloop


@pytest.fixture
def loop(bus):
    with sensorloop.connect(bus.address) as connection:
        yield connection
