import shlex
import sys

import attrs
import pytest

from dataflow.cli import main


@attrs.frozen
class Result:
    status: int
    out: str
    err: str

    @property
    def problems(self):
        return [line for line in self.err.splitlines() if not line.startswith("note: ")]


@pytest.fixture
def dataflow(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(line, *more):
        status = main([*shlex.split(line), *map(str, more)])
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def succeeds(dataflow):
    def run(*words):
        result = dataflow(*words)
        assert (result.status, result.problems) == (0, [])
        return result.out

    return run


@pytest.fixture
def fails(dataflow, tmp_path):
    """The one line that a failing command prints, having changed no file."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def run(*words):
        before = contents()
        result = dataflow(*words)
        assert result.status != 0
        assert (result.out, contents()) == ("", before)
        (line,) = result.problems
        return line

    return run
