"""Start a local Ray or join a cluster, and make actors on it. A process has one Ray at a time."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import socket
import threading
import urllib.parse
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Any

from dataflow.actors.loop import Loop
from dataflow.cluster.errors import ClusterError, MissingRay
from dataflow.errors import DataflowError, UsageError

try:
    import ray

    from dataflow.cluster import internals
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise MissingRay from None

LOCAL, AUTO = "local", "auto"
ANSWER_SECONDS = 5.0
"""How long the head of a cluster gets to show that it is there."""
START_SECONDS = 60.0
"""How long Ray gets to start, and then to find room for a worker."""
SILENCE_SECONDS = 60.0
"""How long a worker that has started may take to answer, before it is taken to hang."""
START_ATTEMPTS = 3
"""For the worker that replaces a dead one."""

_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_HTTP2_SETTINGS = b"\x04"


class Connection:
    """Making one and closing it both block. The last to close ends what the first began."""

    _lock = threading.Lock()
    _session: _RaySession | None = None
    _users = 0

    def __init__(self, address: str) -> None:
        if not isinstance(address, str):
            raise UsageError(f"address= takes 'local', 'auto' or 'HOST:PORT', got {address!r}")
        with self._lock:
            if ray.is_initialized():
                _check_same(address, Connection._session)
            else:
                Connection._session = _RaySession(address)
            Connection._users += 1
            self._is_local = self._session is not None and self._session.is_local
        self._closed = False

    def free_processors(self) -> int:
        resources = ray.cluster_resources() if self._is_local else ray.available_resources()
        return max(1, int(resources.get("CPU", 0)))

    def share(self, data: bytes) -> list[Any]:
        """Store data once for all workers. Unpack the list into a call to pass it."""
        return [ray.put(data)]

    def start_actor(self, kind: type, *, threads: int = 1, spare: bool = False) -> Any:
        """It reserves a processor, unless it is `spare` or the Ray is this process's own."""
        processors = 0 if spare or self._is_local else 1
        actor_class: Any = ray.remote(kind)
        return actor_class.options(num_cpus=processors, max_concurrency=threads).remote()

    def stop_actor(self, actor: Any) -> None:
        if not self._closed:
            ray.kill(actor)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                Connection._users -= 1
                if not Connection._users and self._session is not None:
                    self._session.end()
                    Connection._session = None


@contextlib.asynccontextmanager
async def connected(loop: Loop, address: str) -> AsyncIterator[Connection]:
    """A Ray whose start was cancelled is stopped once it is up."""
    made: Future[Connection] = Future()
    leaving, left = threading.Event(), loop.event()
    ready = loop.event()
    made.add_done_callback(lambda _: loop.from_thread(ready.set))
    arguments = address, made, leaving, functools.partial(loop.from_thread, left.set)
    threading.Thread(target=_hold, args=arguments, name="dataflow cluster", daemon=True).start()
    try:
        await ready.wait()
        yield made.result()
    finally:
        leaving.set()
        if made.done():
            with loop.scope(shield=True):
                await left.wait()


def _hold(
    address: str, made: Future[Connection], leaving: threading.Event, on_left: Callable[[], None]
) -> None:
    try:
        with contextlib.closing(Connection(address)) as connection:
            made.set_result(connection)
            leaving.wait()
    except Exception as error:
        if made.done():
            raise
        made.set_exception(error)
    finally:
        on_left()


def no_room() -> ClusterError:
    return ClusterError(
        f"the cluster did not start a worker within {START_SECONDS:g} s; each needs a free CPU, "
        "so ask for fewer workers, or see `ray status`"
    )


def hung(seconds: float) -> ClusterError:
    return ClusterError(f"it has not answered for {seconds:g} s")


def could_not_start(error: BaseException) -> ClusterError:
    cause = getattr(error, "cause", None)
    remedy = (
        "; every machine needs the same releases of Python and trio-dataflow, and the modules that "
        "the nodes import"
    )
    return ClusterError(
        f"a worker could not start: {last_line(error)}"
        + ("" if isinstance(cause, DataflowError) else remedy)
    )


def is_death(error: BaseException) -> bool:
    """Whether a call failed because its worker is lost, and not because its code raised."""
    return not isinstance(error, ray.exceptions.RayTaskError)


def last_line(error: BaseException) -> str:
    """Ray's errors hold a whole traceback."""
    lines = str(getattr(error, "cause", None) or error).strip().splitlines()
    return lines[-1].strip() if lines else type(error).__name__


class _RaySession:
    """Ray's processes die with the thread that started them, so it has a thread of its own."""

    def __init__(self, address: str) -> None:
        self.address = address
        target = _resolve(address)
        self.is_local = target == LOCAL
        on_loopback = self.is_local or internals.is_loopback(_probe(target))
        self._ending = threading.Event()
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(target, on_loopback, started), name="dataflow ray", daemon=True
        )
        self._thread.start()
        try:
            started.result(START_SECONDS)
        except BaseException as error:
            self._ending.set()
            if not isinstance(error, Exception):
                raise
            reason = last_line(error) if started.done() else f"it took over {START_SECONDS:g} s"
            action = "start a local Ray" if self.is_local else f"join the cluster at {target!r}"
            raise ClusterError(f"cannot {action}: {reason}") from error

    def end(self) -> None:
        self._ending.set()
        self._thread.join()

    def _run(self, address: str, on_loopback: bool, started: Future[None]) -> None:
        try:
            with (
                internals.on_loopback() if on_loopback else contextlib.nullcontext(),
                internals.as_guest(),
                internals.quietly(),
            ):
                if address == LOCAL:
                    _start_local()
                else:
                    ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            self._ending.wait()
        with internals.quietly():
            ray.shutdown()


def _start_local() -> None:
    """Left to count the TPUs itself, Ray would ask a cloud metadata service."""
    with internals.as_local_head():
        ray.init(LOCAL, include_dashboard=False, resources={"TPU": 0}, logging_level=logging.ERROR)


def _resolve(address: str) -> str:
    """`local` or a head's address, so that every head can be probed before Ray is let at it."""
    if address == AUTO:
        address = os.environ.get("RAY_ADDRESS") or AUTO
    if address != AUTO:
        return address
    if (found := internals.find_head()) is None:
        raise ClusterError(
            "'auto' finds no Ray on this machine, and RAY_ADDRESS names none; give the address "
            "that `ray start --head` printed, or use 'local'"
        )
    return found


def _check_same(address: str, session: _RaySession | None) -> None:
    if session is not None and session.address == address:
        return
    current = ray.get_runtime_context().gcs_address
    if address not in (AUTO, current):
        raise UsageError(
            f"cannot use the Ray at {address!r}: this process is connected to the one at "
            f"{current}; pass address='auto' to use that"
        )


def _probe(address: str) -> str:
    """The IP address of a head that answers. Ray itself would keep trying for many minutes."""
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise ClusterError(
            f"expected 'local', 'auto' or HOST:PORT as the address of Ray, got {address!r}; "
            "`ray start --head` prints it"
        )
    try:
        with socket.create_connection((host, port), ANSWER_SECONDS) as link:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true") or _speaks_grpc(link):
                return str(link.getpeername()[0])
        reason = "something else listens there"
    except TimeoutError:
        reason = f"nothing came within {ANSWER_SECONDS:g} s"
    except OSError as error:
        reason = error.strerror or str(error)
    raise ClusterError(
        f"the Ray cluster at {address!r} does not answer: {reason}; check the address that "
        "`ray start --head` printed, or use 'local'"
    )


def _speaks_grpc(link: socket.socket) -> bool:
    link.sendall(_HTTP2_GREETING)
    with link.makefile("rb") as answer:
        return answer.read(4)[3:] == _HTTP2_SETTINGS
