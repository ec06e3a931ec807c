"""The pytest plugin: a `replay` fixture, and the flag that rewrites recordings."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import dataflow as df

if TYPE_CHECKING:
    from dataflow.replaying import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("dataflow").addoption(
        "--update-recordings",
        action="store_true",
        help="rewrite the expected outputs of recordings that the replay fixture finds to differ",
    )


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> Callable[..., Report]:
    """`replay(path, program)` fails the test unless it matches. It takes `df.replay`'s keywords.

    A relative path starts from the test's own folder.
    """

    def check(path: str | os.PathLike[str], program: df.Program, **options: Any) -> Report:
        __tracebackhide__ = True
        file = request.path.parent / path
        report = df.replay(file, program, **options)
        if not report.matches and request.config.getoption("--update-recordings"):
            report = _rewrite(file, program, options)
        if not report.matches:
            pytest.fail(f"{path}: {report}\nIf that is intended, pass --update-recordings.")
        return report

    return check


def _rewrite(file: Path, program: df.Program, options: dict[str, Any]) -> Report:
    """The old file is replaced only by one that is whole, and that replays."""
    __tracebackhide__ = True
    options = {name: each for name, each in options.items() if name not in ("record", "trace")}
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        fresh = Path(folder, file.name)
        before = df.replay(file, program, record=fresh, **options)
        if before._lost is not None:
            pytest.fail(f"{file} cannot be rewritten, since {before._lost}; record it anew.")
        report = df.replay(fresh, program, **options)
        if report.matches:
            fresh.replace(file)
    return report
