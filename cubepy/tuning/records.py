"""Where tunings are kept: in a file that the user names, or else in the disk cache.

A file is lines of JSON: a header, then one for each tuning. Writers only append, each line with one
write, so they need no lock, a later line overrides an earlier, and two files join with `cat`.
"""

from __future__ import annotations

import dataclasses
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
_MOST_BYTES = 64 << 20
_KEPT_IN_CACHE = 8  # for kernels of one name and text, which closures can make many of


class Subject(NamedTuple):
    """What was tuned."""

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
    source: str  # a digest of the kernel, as the first trial compiles it
    trials: tuple[Trial, ...]  # the fastest first

    def line(self) -> bytes:
        trials = [
            {"config": t.config} | ({"skipped": t.skipped} if t.skipped else {"seconds": t.seconds})
            for t in self.trials
        ]
        fields = self.subject._asdict() | {"source": self.source, "trials": trials}
        return json.dumps(fields).encode() + b"\n"


def _record(fields: Any) -> Record | None:
    """None if it is damaged."""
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
            damaged.append(number)  # an unfinished last line may still be on its way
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
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b", buffering=0) as file:
        if file.seek(0, os.SEEK_END) == 0:
            line = json.dumps(_HEADER).encode() + b"\n" + line
        else:
            file.seek(-1, os.SEEK_END)
            line = b"\n" * (file.read(1) != b"\n") + line
        file.write(line)


def _is_writable(path: str) -> bool:
    """A file that is marked read-only stays so even for the administrator."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.access(path, os.W_OK) and bool(os.stat(path).st_mode & 0o222)


class Store:
    """The cache stands in for a file that is not named, or that cannot be written."""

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
