"""Calls a kernel's native code from Python, and lets Ctrl-C stop it. `calling.ll` is the code.

The entry point becomes a built-in function, which Python calls far faster than it does ctypes.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from importlib import resources

from cubepy.codegen.cpu import POLL_SYMBOL
from cubepy.runtime.cpu.jit import Library, immortal, python_functions
from cubepy.support.locks import after_fork

_METH_O = 8
_IMPORTS = (
    *("PyLong_AsVoidPtr", "PyBytes_AsString", "Py_IncRef"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyGILState_Ensure", "PyGILState_Release"),
    *("PyErr_CheckSignals", "PyThread_get_thread_ident"),
)
# CPython's monotonic clock, which needs no GIL.
if sys.version_info >= (3, 13):
    _CLOCK_FUNCTION = "PyTime_MonotonicRaw"
    _CLOCK = """
declare i32 @PyTime_MonotonicRaw(ptr)
define i64 @nanoseconds() nounwind {
  %result = alloca i64
  call i32 @PyTime_MonotonicRaw(ptr %result)
  %now = load i64, ptr %result
  ret i64 %now
}"""
else:
    _CLOCK_FUNCTION = "_PyTime_GetMonotonicClock"
    _CLOCK = """
declare i64 @_PyTime_GetMonotonicClock()
define i64 @nanoseconds() nounwind {
  %now = call i64 @_PyTime_GetMonotonicClock()
  ret i64 %now
}"""


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def library() -> Library:
    text = resources.files(__package__).joinpath("calling.ll").read_text("utf-8")
    text = text.replace("THREAD_ID", f"i{8 * ctypes.sizeof(ctypes.c_ulong)}")
    imports = python_functions(*_IMPORTS, _CLOCK_FUNCTION)
    # Built-in functions and the pool's threads refer to it until the process ends.
    loaded = immortal(Library.from_text(text.replace("; CLOCK", _CLOCK), imports))
    set_main_thread = ctypes.PYFUNCTYPE(None, ctypes.c_ulong)(loaded.address("set_main_thread"))
    set_main_thread(threading.main_thread().ident)
    after_fork(lambda: set_main_thread(threading.get_ident()))
    return loaded


@functools.cache
def _definition() -> _MethodDef:
    return immortal(_MethodDef(b"kernel", library().address("call"), _METH_O, None))


def load_kernel(object_file: bytes) -> Library:
    """Loads a kernel, whose entry point is `run`, and gives it the function that it polls."""
    if POLL_SYMBOL.encode() not in object_file:  # an older export
        return Library(object_file, ["run"])
    loaded = Library(object_file, ["run", POLL_SYMBOL])
    pointer = ctypes.c_void_p.from_address(loaded.address(POLL_SYMBOL))
    pointer.value = library().address("poll_for_stop")
    return loaded


def as_builtin(kernel: int) -> Callable[[bytes], object]:
    """A function of the packed arguments that runs all the cubes in its thread, with no GIL."""
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    make = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    builtin: Callable[[bytes], object] = make(ctypes.addressof(_definition()), kernel, None)
    return builtin
