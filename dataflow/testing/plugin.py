"""The pytest plugin: a `replay` fixture, and the flag that rewrites recordings."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import pytest

import dataflow as df
from dataflow import atomic

if TYPE_CHECKING:
    from dataflow.replaying import ReplayReport

Raises: TypeAlias = type[BaseException] | tuple[type[BaseException], ...]

_REWRITTEN = "dataflow rewrote"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("dataflow").addoption(
        "--update-recordings",
        action="store_true",
        help="rewrite the expected outputs of recordings that the replay fixture finds to differ",
    )


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """The list comes from the tests' reports, which reach this process from any worker."""
    if not config.getoption("--update-recordings"):
        return
    reports = (each for group in terminalreporter.stats.values() for each in group)
    noted = (pair for each in reports for pair in getattr(each, "user_properties", ()))
    lines = sorted({line for name, line in noted if name == _REWRITTEN})
    terminalreporter.section(f"recordings rewritten: {len(lines)}")
    for line in lines:
        terminalreporter.line(line)


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> Callable[..., ReplayReport]:
    """`replay(path, program)` fails the test unless it matches, or gets past a recorded failure.

    A replay that ends in an error passes only if that, or its cause, is of the class `raises=`.
    It takes `df.replay`'s keywords too. A relative path starts from the test's own folder.
    """

    def check(
        path: str | os.PathLike[str],
        program: df.Program,
        *,
        raises: Raises | None = None,
        **options: Any,
    ) -> ReplayReport:
        __tracebackhide__ = True
        file = request.path.parent / path
        report = df.replay(file, program, **options)
        if not (report.matches or report.mended):
            if report.stale is not None:
                pytest.fail(f"{path}: {report}\nIt cannot be rewritten, since {report.stale}")
            if not request.config.getoption("--update-recordings"):
                pytest.fail(f"{path}: {report}\nIf that is intended, pass --update-recordings.")
            _check_error(path, report, raises)
            change = str(report.divergence).partition("\n")[0]
            report = _rewrite(file, program, options)
            request.node.user_properties.append((_REWRITTEN, f"{file}: {change}"))
        _check_error(path, report, raises)
        return report

    return check


def _check_error(path: object, report: ReplayReport, raises: Raises | None) -> None:
    __tracebackhide__ = True
    if (error := report.error) is None:
        if raises is not None:
            pytest.fail(f"{path}: expected {raises!r}, and it does not fail; leave out raises=")
    elif raises is None or not any(isinstance(each, raises) for each in (error, error.__cause__)):
        remedy = f"mend the program, or expect this with raises=df.{type(error).__name__}"
        raise pytest.fail.Exception(f"{path}: the replay fails: {error}\n{remedy}") from error


def _rewrite(file: Path, program: df.Program, options: dict[str, Any]) -> ReplayReport:
    """The old file is replaced only by one that is whole, and that replays."""
    __tracebackhide__ = True
    one_off = ("record", "trace", "watch", "redact")
    options = {name: each for name, each in options.items() if name not in one_off}
    with tempfile.TemporaryDirectory() as folder:
        fresh = Path(folder, file.name)
        df.replay(file, program, record=fresh, **options)
        if not (report := df.replay(fresh, program, **options)).matches:
            pytest.fail(f"{file} cannot be rewritten, since the new one does not replay: {report}")
        with atomic.replacing(file) as written, fresh.open("rb") as source:
            os.chmod(written.name, 0o600)  # a checkout makes every file readable
            shutil.copyfileobj(source, written)
    return report
