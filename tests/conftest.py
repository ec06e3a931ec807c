import os
import shutil
import tempfile

import pytest

from tests.loops import On
from tests.running import WAYS
from tests.shared import SHARED

LONGEST = ("test_conformance.py", "test_docs.py", "test_replay.py", "test_on_ray.py")
"""These start first, or one worker would be left with one of them at the end."""


def pytest_configure(config):
    """Compiled code goes to a scratch folder, never to the user's own cache."""
    folder = os.environ["DATAFLOW_CACHE_DIR"] = tempfile.mkdtemp(prefix="dataflow-cache-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    config.addinivalue_line("markers", "needs_shared: it reads models or speech from ../shared")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_shared") and not SHARED.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"CI must run this test, but {SHARED} is missing", pytrace=False)
        pytest.skip("no public models in ../shared")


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
