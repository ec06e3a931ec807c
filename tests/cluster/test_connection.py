"""What happens around `ray.init`, which is replaced here, so that no Ray starts."""

import os
import socket
import warnings
from unittest import mock

import pytest
import ray

from dataflow.cluster import ClusterError
from dataflow.cluster.connection import Connection


@pytest.fixture(autouse=True)
def init(monkeypatch, tmp_path):
    """No other Ray on this machine is found either."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr("ray._private.services._find_address_from_flag", lambda flag: set())
    monkeypatch.setattr(ray, "init", init := mock.Mock())
    return init


@pytest.fixture
def head(tmp_path):
    """An address that `ray start` has left behind. Nothing listens there yet."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        (tmp_path / "ray").mkdir()
        address = f"127.0.0.1:{bound.getsockname()[1]}"
        (tmp_path / "ray" / "ray_current_cluster").write_text(address)
        yield address


def test_what_the_application_changes_as_ray_starts_stays(init):
    def meanwhile(*_, **__):
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        os.environ["PYTHONBREAKPOINT"] = "ray.util.rpdb._driver_set_trace"  # as Ray does
        os.environ.update(ADDED="new", CHANGED="new", PYTHONPATH="new")
        del os.environ["REMOVED"]
        warnings.filterwarnings("ignore", "the application's")

    init.side_effect = meanwhile
    before = {"CHANGED": "old", "PYTHONBREAKPOINT": "0", "RAY_USAGE_STATS_ENABLED": "1"}
    with mock.patch.dict(os.environ, before, REMOVED="old"):
        expected = dict(os.environ, ADDED="new", CHANGED="new", PYTHONPATH="new")
        del expected["REMOVED"]
        filters = list(warnings.filters)
        Connection("local").close()
        assert dict(os.environ) == expected
        assert warnings.filters[0][1].pattern == "the application's"
        assert warnings.filters[1:] == filters


@pytest.mark.parametrize("variable", [None, "", "auto"])
def test_auto_probes_the_head_that_ray_finds(init, head, monkeypatch, variable):
    if variable is not None:
        monkeypatch.setenv("RAY_ADDRESS", variable)
    with pytest.raises(ClusterError, match=f"'{head}' does not answer: Connection refused"):
        Connection("auto")
    init.assert_not_called()


def test_auto_joins_a_head_on_loopback_from_loopback(init, head, monkeypatch):
    monkeypatch.setattr("dataflow.cluster.connection._probe", lambda address: "127.0.0.1")
    seen = []
    init.side_effect = lambda address, **_: seen.extend(
        [address, ray._private.ray_constants.ENABLE_RAY_CLUSTER]
    )
    Connection("auto").close()
    assert seen == [head, False]


def test_auto_with_nothing_to_find():
    with pytest.raises(ClusterError, match="'auto' finds no Ray on this machine.*or use 'local'"):
        Connection("auto")


@pytest.mark.parametrize(
    ("name", "purpose"),
    [
        ("ray._private.ray_constants.ENABLE_RAY_CLUSTER", "loopback"),
        ("ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR", "loopback"),
        ("ray._private.node.Node.start_api_server", "metadata"),
    ],
)
def test_a_ray_that_lacks_what_keeps_it_private_is_not_started(init, monkeypatch, name, purpose):
    monkeypatch.delattr(name)
    before = dict(os.environ)
    with pytest.raises(ClusterError, match=f"has no {name}, which .*{purpose}.*; install Ray"):
        Connection("local")
    init.assert_not_called()
    assert dict(os.environ) == before


def test_a_ray_that_ignores_what_keeps_it_on_loopback_is_not_started(init, monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    with pytest.raises(ClusterError, match="would listen on 192.0.2.1"):
        Connection("local")
    init.assert_not_called()
