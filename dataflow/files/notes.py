"""How a reader or a writer tells the user of something, and goes on."""

from __future__ import annotations

import warnings

from dataflow.errors import DataflowWarning


class Note(DataflowWarning):
    """Nothing is wrong, but the user should know how a file was taken."""


def note(message: str) -> None:
    warnings.warn(message, Note, stacklevel=1)


def warn(message: str) -> None:
    warnings.warn(message, DataflowWarning, stacklevel=1)
