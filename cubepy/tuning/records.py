"""Where tunings are kept: in a file that the user names, or else in the disk cache.

A file has one line of JSON for its header, and then one for each tuning. Writers only append, each
line with one write, so they need no lock. A later line overrides an earlier one, and two files can
be joined with `cat`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import os
import sys
import warnings
from typing import Any, NamedTuple

from cubepy import cache
from cubepy.codegen.literals import canonical
from cubepy.errors import FormatError

FORMAT_VERSION = 1
_HEADER = {"format": "cubepy tuning", "format_version": FORMAT_VERSION}
_HEADER_LINE = json.dumps(_HEADER).encode() + b"\n"
_MOST_BYTES = 64 << 20
_KEPT_IN_CACHE = 8  # records under one key: closures of one function share their key


class Subject(NamedTuple):
    """What a tuning applies to."""

    kernel: str
    device: str
    key: dict[str, Any]


class Trial(NamedTuple):
    config: dict[str, Any]  # as JSON
    seconds: float | None
    skipped: str = ""  # why it has no time


@dataclasses.dataclass(frozen=True)
class Record:
    subject: Subject
    source: str  # a digest of the kernel and all that it reads, with the winning config
    trials: tuple[Trial, ...]  # the fastest first

    def line(self) -> bytes:
        trials = [
            {"config": t.config} | ({"skipped": t.skipped} if t.skipped else {"seconds": t.seconds})
            for t in self.trials
        ]
        fields = self.subject._asdict() | {"source": self.source, "trials": trials}
        return json.dumps(fields).encode() + b"\n"


def _record(fields: Any) -> Record | None:
    """The record in a decoded line, or None if the line is damaged."""
    match fields:
        case {
            "kernel": str(kernel),
            "device": str(device),
            "key": dict(key),
            "source": str(source),
            "trials": [_, *_] as listed,
        }:
            trials = [trial for entry in listed if (trial := _trial(entry))]
            if len(trials) == len(listed) and not trials[0].skipped:
                return Record(Subject(kernel, device, key), source, tuple(trials))
    return None


def _trial(fields: Any) -> Trial | None:
    match fields:
        case {"config": dict(config), "seconds": float() | int() as seconds}:
            return Trial(config, seconds) if 0 <= seconds <= sys.float_info.max else None
        case {"config": dict(config), "skipped": str(reason)} if reason:
            return Trial(config, None, reason)
    return None


def _decoded(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _parsed(path: str, data: bytes) -> list[Record]:
    if _HEADER_LINE.startswith(data.lstrip()):  # no writer has got past the header
        return []
    records, damaged, is_ours = [], [], False
    for number, line in enumerate(data.splitlines(), 1):
        if not line.strip():
            continue
        fields = _decoded(line)
        if isinstance(fields, dict) and fields.get("format") == _HEADER["format"]:
            if (version := fields.get("format_version")) != FORMAT_VERSION:
                raise FormatError(
                    f"{path} is a tuning file of version {version}, but this cubepy reads version "
                    f"{FORMAT_VERSION}: upgrade cubepy, or name another file"
                )
            is_ours = True
        elif not is_ours:
            raise FormatError(
                f"{path} is not a tuning file, or its first line is damaged: "
                "remove it to tune again, or name another file"
            )
        elif record := _record(fields):
            records.append(record)
        elif not data.endswith(line):
            damaged.append(number)  # not an unfinished last line: its writer may be at work
    if damaged:
        listed = ", ".join(map(str, damaged[:5])) + "..." * (len(damaged) > 5)
        message = f"{path} is damaged at line {listed}; what was there is tuned again"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return records


_read_files: dict[str, tuple[tuple[int, ...], list[Record]]] = {}


def _read(path: str) -> list[Record]:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            state = (status.st_ino, status.st_size, status.st_mtime_ns)
            if path not in _read_files or _read_files[path][0] != state:
                if len(data := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                    raise FormatError(
                        f"{path} is over a tuning file's limit of {_MOST_BYTES >> 20} MiB"
                    )
                _read_files[path] = state, _parsed(path, data)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise FormatError(f"cannot read the tuning file {path}: {error.strerror}") from None
    return _read_files[path][1]


def _append(path: str, line: bytes) -> None:
    """Adds the line, or raises and leaves the file as it was."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b", buffering=0) as file:
        file.seek(0)
        before = file.readall()
        if _HEADER_LINE.startswith(begun := before.lstrip()):  # empty, or its writer was stopped
            data = _HEADER_LINE[len(begun) :] + line
        else:
            data = line if before.endswith(b"\n") else b"\n" + line
        try:
            rest = data
            while rest:  # a disk that fills takes a part, and reports its error at the next write
                rest = rest[file.write(rest) :]
        except BaseException:
            with contextlib.suppress(OSError):
                _take_back(file, len(before), data)
            raise


def _take_back(file: io.FileIO, start: int, data: bytes) -> None:
    """Removes a partial write of `data`, unless another process has appended since `start`."""
    file.seek(start)
    if (written := file.readall()) != data and data.startswith(written):
        file.truncate(start)


def _is_writable(path: str) -> bool:
    """A file without write permission counts as read-only even for root, who could write it."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.access(path, os.W_OK) and bool(os.stat(path).st_mode & 0o222)


class Store:
    """One subject's records: in the tuning file, or in the cache if no file can be written."""

    def __init__(self, file: str | None, subject: Subject, text: str) -> None:
        chosen = file or os.environ.get("CUBEPY_TUNING_FILE")
        self._path = os.path.abspath(os.path.expanduser(chosen)) if chosen else None
        self._subject = canonical(subject)
        self._cache_key = f"tuning {self._subject} {text}"

    def _cached(self) -> list[bytes]:
        return (cache._get(self._cache_key) or b"").splitlines(keepends=True)

    def find(self) -> list[Record]:
        """The latest first."""
        records = _read(self._path) if self._path else []
        if not (self._path and _is_writable(self._path)):
            records = [
                *filter(None, (_record(_decoded(line)) for line in self._cached())),
                *records,
            ]
        return [record for record in records[::-1] if canonical(record.subject) == self._subject]

    def add(self, record: Record) -> None:
        if self._path and _is_writable(self._path):
            try:
                _append(self._path, record.line())
                return
            except OSError as error:
                message = f"cannot add to the tuning file {self._path}: {error.strerror}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        cache._put(self._cache_key, b"".join([*self._cached(), record.line()][-_KEPT_IN_CACHE:]))
