import pytest

from tests.loops import On


@pytest.fixture
def on_trio():
    return On("trio")
