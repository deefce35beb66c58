import pytest

from tests.hosts.cluster import host, linked
from tests.processes import RedisServer


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    with RedisServer() as redis, host(folder, "a", redis) as a, host(folder, "b", redis) as b:
        linked(a, b)
        yield a, b


@pytest.fixture
def here(pair):
    with pair[0].connect() as loop:
        yield loop


@pytest.fixture
def there(pair):
    with pair[1].connect(stall_seconds=1) as loop:
        yield loop
