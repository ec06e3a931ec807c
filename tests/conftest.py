import pytest

from tests.running import WAYS


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param


@pytest.fixture(params=list(WAYS))
def run(request):
    """Each way to run a whole stream, as `run(program, feeds, parameters=None)`."""
    return WAYS[request.param]
