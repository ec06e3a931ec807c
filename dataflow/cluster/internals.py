"""The settings that Ray offers only through its internals or the environment.

Each holds just while Ray starts. The application's other threads run meanwhile, so each takes back
its own change and no other. A Ray that lacks an internal which keeps it private is not started.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray

from dataflow.cluster.errors import ClusterError

_CONSTANTS = "ray._private.ray_constants"
_SERVICES = "ray._private.services"
_KEEPS_TO_LOOPBACK = "keeps it on loopback"


def find_head() -> str | None:
    """The address that Ray would take `auto` to mean, whether or not anything answers there."""
    purpose = "finds a running cluster"
    _internal(f"{_SERVICES}.find_gcs_addresses.cache_clear", purpose)()
    find = _internal(f"{_SERVICES}.get_ray_address_from_environment", purpose)
    try:
        return str(find("auto", None))
    except ConnectionError:
        return None


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Otherwise Ray swaps a loopback address for the one that has a route to the internet.

    This process has read the variable already, and those that Ray starts have yet to.
    """
    variable = _internal(f"{_CONSTANTS}.ENABLE_RAY_CLUSTERS_ENV_VAR", _KEEPS_TO_LOOPBACK)
    with (
        _variables({variable: "0"}),
        _patched(f"{_CONSTANTS}.ENABLE_RAY_CLUSTER", False, _KEEPS_TO_LOOPBACK),
    ):
        own_address = _internal("ray.util.get_node_ip_address", _KEEPS_TO_LOOPBACK)
        if not is_loopback(address := own_address()):
            raise _unsupported(f"would listen on {address}, and not on loopback alone")
        yield


@contextlib.contextmanager
def as_local_head() -> Iterator[None]:
    """With the dashboard off, Ray still starts its API server, for usage reports alone.

    That server asks the cloud metadata services where it is, even when reporting is off, and has
    no switch. So it is not started.

    Ray would also lower its workers' priority, so that any other process could stall a stream.
    """
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    api_server = "ray._private.node.Node.start_api_server"
    with (
        _variables(variables),
        _patched(api_server, mock.Mock(), "keeps it from asking the cloud metadata services"),
    ):
        yield


@contextlib.contextmanager
def as_guest() -> Iterator[None]:
    """SIGTERM and `breakpoint()` stay the application's."""
    hook = os.environ.get("PYTHONBREAKPOINT")
    try:
        with mock.patch(f"{_CONSTANTS}.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True, create=True):
            yield
    finally:
        if os.environ.get("PYTHONBREAKPOINT", "").startswith("ray."):
            _assign("PYTHONBREAKPOINT", hook)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Ray leaves files open, and announces changes to features that are not used here.

    `catch_warnings` would also drop the filters that another thread adds meanwhile.
    """
    filters: Any = warnings.filters
    ours = [
        ("ignore", None, ResourceWarning, None, 0),
        ("ignore", None, Warning, re.compile(r"ray\."), 0),
    ]
    filters[:0] = ours
    try:
        yield
    finally:
        filters[:] = [each for each in filters if not any(each is one for one in ours)]


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in values.items():
            if os.environ.get(name) == value:
                _assign(name, before[name])


def _assign(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _patched(name: str, value: object, purpose: str) -> contextlib.AbstractContextManager[object]:
    _internal(name, purpose)
    return mock.patch(name, value)


def _internal(name: str, purpose: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise _unsupported(f"has no {name}, which {purpose}") from None


def _unsupported(problem: str) -> ClusterError:
    return ClusterError(
        f"Ray {ray.__version__} {problem}; install Ray 2.61, or a later trio-dataflow"
    )
