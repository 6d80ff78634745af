"""Tells which of NumPy's arrays were made within a block, at no cost to the code in it.

NumPy lets a context choose its allocator, and each array remembers the one that made it (NEP 49).
A block gets a copy of the present allocator, which differs only in its name.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy._core import multiarray

from cubepy.support.locks import new_lock


class _Handler(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("allocator", ctypes.c_void_p * 5),
    ]


def _function(where: Any, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)(where)


_object, _address = ctypes.py_object, ctypes.c_void_p
_pointer_in = _function(
    ("PyCapsule_GetPointer", ctypes.pythonapi), _address, _object, ctypes.c_char_p
)
_new_capsule = _function(("PyCapsule_New", ctypes.pythonapi), _object, _address, _address, _address)
_allocate = _function(("PyMem_RawMalloc", ctypes.pythonapi), _address, ctypes.c_size_t)
# NumPy's C functions keep their numbers in its table, as part of its binary interface.
_table = ctypes.cast(_pointer_in(vars(multiarray)["_ARRAY_API"], None), ctypes.POINTER(_address))
_set_handler, _get_handler = (
    _function(_table[304], _object, _object),
    _function(_table[305], _object),
)
_CAPSULE_NAME = b"mem_handler\0"


class _Copy:
    """Of an allocator. Its memory is never freed, since an array may need it to the very end."""

    def __init__(self, original: object) -> None:
        found = _Handler.from_address(_pointer_in(original, _CAPSULE_NAME))
        handler, self.name = _Handler.from_buffer_copy(found), f"cubepy_tape_{next(_numbers)}"
        handler.name = self.name.encode()
        kept = _allocate(len(data := bytes(handler) + _CAPSULE_NAME))
        ctypes.memmove(kept, data, len(data))
        self.capsule = _new_capsule(kept, kept + ctypes.sizeof(_Handler), None)
        _originals[self.capsule] = original
        self._references = sys.getrefcount(self.capsule)

    def is_in_use(self) -> bool:
        """By an array, or by a context."""
        return sys.getrefcount(self.capsule) > self._references


_copies: defaultdict[object, deque[_Copy]] = defaultdict(deque)  # by their original
_originals: dict[object, object] = {}
_numbers, _lock = itertools.count(), new_lock()


@contextmanager
def marking() -> Iterator[str]:
    """Gives the mark that the arrays made within the block will have."""
    present = _get_handler()
    with _lock:
        copies = _copies[original := _originals.get(present, present)]
        copies.rotate(-1)
        if not copies or copies[-1].is_in_use():
            copies.append(_Copy(original))
        _set_handler((copy := copies[-1]).capsule)
    try:
        yield copy.name
    finally:
        _set_handler(present)


def mark_of(array: object) -> str | None:
    """That of the array which owns the memory."""
    while isinstance(array, np.ndarray):
        if array.base is None:
            name: str | None = vars(multiarray)["get_handler_name"](array)
            return name
        array = array.base
    return None
