"""Changes many files of an export's folder as one step, which survives a kill or a power cut.

The folder may hold other files, and hosts read it as a flat list, so it cannot be swapped for a
new one. A writer uses a redo journal instead:

1. It writes the new files, and a list of the old ones to remove, in the subfolder `_STAGING`.
2. It renames that subfolder to `_JOURNAL`. This is the commit.
3. It removes every old file, then moves the new ones into place, and removes the journal.

`current_files` sees through a journal that was left behind, and the next writer completes it. A
host that knows nothing of journals may find files missing after a kill, but no old ones beside new.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from cubepy.errors import ArgumentValueError, FormatError

_STAGING = ".export-in-progress"
_JOURNAL = "unfinished-export"  # not hidden, so that `cp -r DIR/*` takes it along
_REMOVALS = "removals"  # in the journal: a JSON list of names


@contextlib.contextmanager
def locked(folder: Path, *, to_write: bool) -> Iterator[None]:
    """Keeps a writer apart from other writers and from readers. The system frees it at a kill."""
    if sys.platform == "win32":  # it cannot lock a folder
        yield
        return
    import fcntl

    with _opened(folder) as descriptor:
        with contextlib.suppress(OSError):  # nor can some network file systems
            fcntl.flock(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # closing is not enough if a thread has forked
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def current_files(folder: Path) -> dict[str, Path]:
    """Where each of the folder's files is, by name, as of the last commit."""
    new, removals = _read_journal(folder)
    return {path.name: path for path in folder.iterdir() if path.name not in removals} | new


def commit(folder: Path, files: Mapping[str, bytes], removals: Collection[str] = ()) -> None:
    """Writes `files` and removes `removals`: all of it, or none. The caller holds the lock."""
    if blocked := [name for name in (*files, *removals) if (folder / name).is_dir()]:
        raise ArgumentValueError(f"cannot replace {folder / blocked[0]}: it is a folder")
    _apply_journal(folder)
    if (staging := folder / _STAGING).exists():
        shutil.rmtree(staging)
    try:
        staging.mkdir()
        for name, data in {**files, _REMOVALS: json.dumps([*removals]).encode()}.items():
            with open(staging / name, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        _sync(staging)
        staging.rename(folder / _JOURNAL)
        _apply_journal(folder)
    except BaseException:  # as after Ctrl-C or on a full disk: tidy up, whichever side it was on
        shutil.rmtree(staging, ignore_errors=True)
        with contextlib.suppress(OSError):
            _apply_journal(folder)
        raise


def _read_journal(folder: Path) -> tuple[dict[str, Path], set[str]]:
    """The new files that are not yet in place, and the names that are to go for good."""
    if not (listing := folder / _JOURNAL / _REMOVALS).exists():
        return {}, set()
    try:
        removals = set(json.loads(listing.read_bytes()))
    except (TypeError, ValueError):
        raise FormatError(f"{listing} is damaged: remove its folder, and export again") from None
    return {path.name: path for path in listing.parent.iterdir() if path != listing}, removals


def _apply_journal(folder: Path) -> None:
    """It can be stopped anywhere and run again, since a file that was moved leaves the journal."""
    if not (journal := folder / _JOURNAL).exists():
        return
    new, removals = _read_journal(folder)
    _sync(folder)
    # A manifest is never without its code: it goes first, and comes last.
    old = [path for path in folder.iterdir() if path.name in new or path.name in removals]
    for path in _manifests_last(old)[::-1]:
        path.unlink()
    for path in _manifests_last(new.values()):
        path.rename(folder / path.name)
    _sync(folder)
    (journal / _REMOVALS).unlink(missing_ok=True)
    journal.rmdir()


def _manifests_last(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (path.suffix == ".json", path.name))


def _sync(folder: Path) -> None:
    """Puts the folder's list of names on the disk, if its file system has a way to."""
    with contextlib.suppress(OSError), _opened(folder) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
