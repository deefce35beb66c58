import pytest

from benchmarks.recovery import trial
from tests.processes import program


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_under_the_demos_load_each_service_and_redis_can_be_killed_in_turn(tmp_path):
    """The trial raises for a sample that is wrong, repeated, or missing without a gap."""
    program("redis-server")
    outcomes = trial.run(tmp_path)
    assert all(outcomes[name].missed > 0 for name in ("encoder", "osi", "preprocess"))
    assert outcomes["redis"].missed == 0
