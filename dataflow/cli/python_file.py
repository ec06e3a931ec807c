"""A graph from the user's own Python file."""

from __future__ import annotations

import inspect
import itertools
import sys
import traceback
import types
from pathlib import Path
from typing import Any

import dataflow as df
from dataflow.errors import DataflowError, GraphError, choices


def load_graph(path: Path, name: str) -> df.Graph:
    """`name` is a graph in the file, or a function that returns one."""
    where = f"model {f'{path}:{name}'!r}"
    if not path.is_file():
        raise GraphError(f"{where}: there is no file {str(path)!r}; check the path")
    try:
        defined = _execute(path)
        if name not in defined:
            likely = [key for key, each in defined.items() if _may_be_model(each)]
            raise GraphError(f"{where}: the file defines no {name!r}; {choices(name, likely)}")
        graph = defined[name]() if callable(defined[name]) else defined[name]
    except DataflowError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {each.lineno}" for each in frames if each.filename == str(path)]
        raise GraphError(
            f"{where}: building it raised {type(error).__name__}{''.join(lines[-1:])}: {error}"
        ) from error
    if not isinstance(graph, df.Graph):
        raise GraphError(
            f"{where}: expected a df.Graph or a function that returns one, "
            f"got {type(graph).__name__}"
        )
    return graph


def modules_beside(path: Path) -> list[Path]:
    """The user's own modules that the file has imported."""
    folder = path.resolve().parent
    files = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    found = (Path(file) for file in files if isinstance(file, str) and "site-packages" not in file)
    return sorted(file for file in found if file.is_relative_to(folder) and file.is_file())


def _execute(path: Path) -> dict[str, Any]:
    """As the module that `import` would make, so that a test finds a recording's classes.

    An import would also leave a cache beside the file, and could not take two files of one name.
    """
    sys.path.insert(0, str(path.resolve().parent))
    names = itertools.chain([path.stem], (f"{path.stem}_{n}" for n in itertools.count(2)))
    module = types.ModuleType(next(name for name in names if name not in sys.modules))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return vars(module)


def _may_be_model(candidate: object) -> bool:
    return isinstance(candidate, df.Graph) or inspect.isfunction(candidate)
