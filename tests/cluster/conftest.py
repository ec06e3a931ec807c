import contextlib
import os
import secrets
from unittest import mock

import pytest

from dataflow.cluster.connection import Connection
from tests.loops import On


@pytest.fixture(scope="module")
def local_ray():
    """One Ray for a module's tests. With a token given, it writes none to the user's home."""
    with mock.patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex(32)):
        with contextlib.closing(Connection("local")) as connection:
            yield connection


@pytest.fixture
def on_trio():
    return On("trio")
