import os
import shutil
import tempfile

import pytest

from tests.loops import On
from tests.running import WAYS


def pytest_configure(config):
    """Compiled code goes to a scratch folder, never to the user's own cache."""
    folder = os.environ["DATAFLOW_CACHE_DIR"] = tempfile.mkdtemp(prefix="dataflow-cache-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(params=["numpy", "native"])
def backend(request):
    return request.param


@pytest.fixture(params=["trio", "asyncio"])
def on(request):
    return On(request.param)


@pytest.fixture(params=list(WAYS))
def run(request):
    """Each way to run a whole stream, as `run(program, feeds, parameters=None)`."""
    return WAYS[request.param]
