import pytest

from tests.random_control import check


@pytest.mark.parametrize("seed", range(30))
def test_nested_control_flow_and_state_equal_plain_python(seed, backend):
    check(seed, backend)
