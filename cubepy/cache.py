"""The disk cache: bytes under a key, shared by all of a user's processes.

An entry is one file, renamed into place whole and checked against its own digest when read, so no
lock is needed. Whatever goes wrong with the disk, the only cost is compiling again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cubepy.errors import ArgumentValueError
from cubepy.support.arithmetic import ceil_div

__all__ = ["Info", "clear", "info"]

_FORMAT = b"cubepy cache 1\n"
_DEFAULT_LIMIT = 512 << 20
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]{16}\.partial)")
# The length of this file counts the blocks in use. Appending to it is atomic, and tells a writer
# when the cache is full without listing the directory.
_SIZE_FILE, _BLOCK = "cubepy.tally", 1024
_ABANDONED_AFTER = 600  # seconds
_IMPORTED = time.time()
_loaded: dict[str, tuple[object, bool]] = {}  # by module: its spec, and whether it was edited


class Info(NamedTuple):
    """What `info` gives: `.directory`, `.entries`, `.bytes` and `.limit`."""

    directory: str
    entries: int
    bytes: int
    limit: int  # in bytes; 0 if the cache is off


def info() -> Info:
    """Where the cache is, and how much it holds."""
    sizes = [found.st_size for path, found in _files(_directory()) if path.endswith(".entry")]
    return Info(_directory(), len(sizes), sum(sizes), _limit())


def clear() -> None:
    """Removes every entry. Other files in the directory stay."""
    directory = _directory()
    for path in [*(path for path, _ in _files(directory)), os.path.join(directory, _SIZE_FILE)]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)


def _cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes under the key, which `make` supplies if they are missing.

    The versions of cubepy, llvmlite, NumPy and Python, and the platform, are added to every key.
    """
    if (data := _get(key)) is None:
        _put(key, data := make())
    return data


def _is_on() -> bool:
    return _limit() > 0 and _toolchain() is not None


def _get(key: str) -> bytes | None:
    if not _is_on():
        return None
    name = _name(key)
    path = os.path.join(_directory(), f"{name}.entry")
    try:
        with open(path, "rb") as file:
            # Entries hold native code, so only the user's own and the administrator's will do.
            if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):
                return None
            head, data = file.read(len(_FORMAT) + 32), file.read()
    except OSError:
        return None
    if head != _head(name, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as recently used
    return data


def _put(key: str, data: bytes) -> None:
    if not _is_on() or _runs_edited_code():
        return
    directory, name = _directory(), _name(key)
    if len(whole := _head(name, data) + data) > _limit():
        return
    partial = os.path.join(directory, f"{name}.{os.urandom(8).hex()}.partial")
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
        with open(os.path.join(directory, _SIZE_FILE), "ab") as counter:
            unknown = counter.tell() == 0
            counter.write(bytes(_blocks(len(whole))))
            full = counter.tell() * _BLOCK > _limit()
        with open(partial, "xb") as file:
            file.write(whole)
        os.replace(partial, os.path.join(directory, f"{name}.entry"))
        if full or unknown:
            _trim(directory)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def _trim(directory: str) -> None:
    """Evicts the least recently used entries, down to 7/8 of the limit, and abandoned writes."""
    used = kept = 0
    for path, found in sorted(_files(directory), key=lambda file: -file[1].st_mtime_ns):
        if path.endswith(".entry"):
            used += _blocks(found.st_size)
            wanted = not kept or used * _BLOCK <= _limit() * 7 // 8
            kept = used if wanted else kept
        else:
            wanted = found.st_mtime > time.time() - _ABANDONED_AFTER
        if not wanted:
            with contextlib.suppress(OSError):
                os.unlink(path)
    os.truncate(os.path.join(directory, _SIZE_FILE), kept)


def _blocks(size: int) -> int:
    return ceil_div(size, _BLOCK)


def _files(directory: str) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # another process removed it
                if _OWN_FILE.fullmatch(entry.name) and entry.is_file():
                    yield entry.path, entry.stat()


def _name(key: str) -> str:
    return hashlib.sha256(f"{_toolchain()} {key}".encode(errors="surrogatepass")).hexdigest()


def _head(name: str, data: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(name.encode() + data).digest()


def _directory() -> str:
    if chosen := os.environ.get("CUBEPY_CACHE_DIR"):
        return os.path.abspath(os.path.expanduser(chosen))
    import platformdirs  # here, since importing it takes some milliseconds

    try:
        return platformdirs.user_cache_dir("cubepy", appauthor=False, opinion=False)
    except RuntimeError:  # the user has no home, so there is no cache: nothing can be made here
        return os.path.join(os.devnull, "cubepy")


def _limit() -> int:
    if os.environ.get("CUBEPY_CACHE", "").strip().lower() in ("0", "off", "false", "no"):
        return 0
    if not (text := os.environ.get("CUBEPY_CACHE_LIMIT", "").strip()):
        return _DEFAULT_LIMIT
    if not (match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([KMG]?)(?:I?B)?", text.upper())):
        raise ArgumentValueError(f"CUBEPY_CACHE_LIMIT must be a size such as 500M, not {text!r}")
    return int(float(match[1]) * {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}[match[2]])


@functools.cache
def _sources() -> list[str]:
    return sorted(
        os.path.join(folder, name)
        for folder, _, names in os.walk(os.path.dirname(__file__))
        for name in names
        if name.endswith(".py")
    )


def _is_edited(path: str) -> bool:
    """Since cubepy was imported."""
    try:
        return _IMPORTED < os.stat(path).st_mtime <= time.time()
    except OSError:
        return True


def _runs_edited_code() -> bool:
    """Whether a module was loaded from a changed file, so that the digest is not of what runs.

    Each is looked at once, since hundreds of `stat`s are slow in a sandbox or over a network.
    """
    for name, module in sys.modules.copy().items():
        if name.startswith("cubepy.") and (spec := getattr(module, "__spec__", None)):
            if name not in _loaded or _loaded[name][0] is not spec:  # a reload makes a new one
                _loaded[name] = spec, _is_edited(spec.origin or "")
    return any(is_edited for _, is_edited in [*_loaded.values()])


@functools.cache
def _toolchain() -> str | None:
    """A digest of all that turns IR into code. None if cubepy's own sources cannot be read."""
    facts = (sys.platform, platform.machine(), sys.version_info[:2], np.__version__)
    digest = hashlib.sha256(repr(facts).encode())
    # Importing llvmlite would be slow, and so would asking the package metadata.
    llvmlite = importlib.util.find_spec("llvmlite")
    origin = llvmlite.origin if llvmlite else None
    version = [os.path.join(os.path.dirname(origin), "_version.py")] if origin else []
    try:
        for path in [*_sources(), *version]:
            with open(path, "rb", buffering=0) as file:
                digest.update(os.path.basename(path).encode() + b"\0" + file.read() + b"\0")
    except OSError:
        return None
    return digest.hexdigest() if _sources() and not any(map(_is_edited, _sources())) else None
