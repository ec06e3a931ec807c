"""Replace a file atomically: a reader, or a crash, finds the old content or the whole of the new.

The content goes to a hidden draft in the same folder, since a rename is atomic only within one file
system. A draft's name starts with a hash of its target's, which keeps it short enough for any
target, and lets `remove_drafts` find it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

DRAFT_SUFFIX = ".part"


@contextlib.contextmanager
def replacing(
    path: str | os.PathLike[str], *, private: bool = False, sync: bool = True
) -> Iterator[BinaryIO]:
    """A seekable file that takes the place of `path` if the block ends well. Raises `OSError`.

    A symbolic link stays, and its target is replaced. A file that is replaced hands on its mode,
    and its owner and group where that is allowed. A new one has mode 0600 if `private`, and else
    what the umask leaves. Without `sync`, a power cut may leave the file damaged.
    """
    target = Path(os.path.realpath(path))
    old = _status(target)
    draft = target.with_name(_draft_name(target, os.urandom(8).hex()))
    # Access is checked only on opening, so a draft must never be more open than its target.
    opener = functools.partial(os.open, mode=0o600 if private or old else 0o666)
    try:
        with open(draft, "x+b", opener=opener) as file:
            if old:
                _copy_access(old, draft)
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(target)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def sync_folder(path: str | os.PathLike[str]) -> None:
    """After this, a power cut cannot bring back the file that `path` replaced."""
    if os.name == "posix":
        folder = os.open(Path(os.path.realpath(path)).parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_drafts(path: str | os.PathLike[str]) -> None:
    """Clear away what a process left, if it was killed as it wrote `path`."""
    target = Path(os.path.realpath(path))
    for draft in target.parent.glob(_draft_name(target, "*")):
        draft.unlink(missing_ok=True)


def _status(target: Path) -> os.stat_result | None:
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):  # a rename would destroy a device or a pipe
        raise OSError("it is not a regular file")
    return status


def _copy_access(old: os.stat_result, draft: Path) -> None:
    if hasattr(os, "chown"):
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):  # only root may do the second
            with contextlib.suppress(OSError):
                os.chown(draft, owner, group)
    draft.chmod(stat.S_IMODE(old.st_mode))


def _draft_name(target: Path, mark: str) -> str:
    name = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]
    return f".dataflow-{name}-{mark}{DRAFT_SUFFIX}"
