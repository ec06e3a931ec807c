import pytest

from tests.cli.conftest import dataflow, fails, succeeds
from tests.server.serving import serving

__all__ = ["dataflow", "fails", "succeeds"]


@pytest.fixture(scope="package")
def server():
    names = "total pair frames louder ragged words fragile slow endless unusual spectral noisy"
    with serving(*names.split(), limits={"message_bytes": 1 << 20}) as started:
        yield started
