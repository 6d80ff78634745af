"""Makes a kernel's entry point a built-in function, which Python calls far faster than ctypes."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from cubepy.runtime.cpu.jit import Library, immortal, python_functions

# `kernel` is its address as an int, and `packed` the arguments as bytes, from the count on.
_CALL = """
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_IncRef(ptr)

define ptr @call(ptr %kernel, ptr %packed) nounwind {
  %run = call ptr @PyLong_AsVoidPtr(ptr %kernel)
  %arguments = call ptr @PyBytes_AsString(ptr %packed)
  %count = load <3 x i64>, ptr %arguments, align 1
  %cubes = call i64 @llvm.vector.reduce.mul.v3i64(<3 x i64> %count)
  %thread = call ptr @PyEval_SaveThread()
  call void %run(ptr %arguments, i64 0, i64 %cubes)
  call void @PyEval_RestoreThread(ptr %thread)
  call void @Py_IncRef(ptr %packed)
  ret ptr %packed
}
"""
_IMPORTS = (
    "PyLong_AsVoidPtr",
    "PyBytes_AsString",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "Py_IncRef",
)
_METH_O = 8


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _definition() -> _MethodDef:
    # Functions refer to both until the very end of the interpreter.
    library = immortal(Library.from_text(_CALL, python_functions(*_IMPORTS)))
    return immortal(_MethodDef(b"kernel", library.address("call"), _METH_O, None))


def as_builtin(kernel: int) -> Callable[[bytes], object]:
    """Runs all the cubes in the calling thread, with no GIL."""
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    make = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    builtin: Callable[[bytes], object] = make(ctypes.addressof(_definition()), kernel, None)
    return builtin
