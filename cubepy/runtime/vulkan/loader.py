"""Calls Vulkan through ctypes, by the tables in `api`."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.errors import DeviceError, OutOfMemoryError
from cubepy.runtime.backend import NoDevice
from cubepy.runtime.vulkan import api

_SCALARS: dict[str, Any] = {
    "void": None,
    "char": ctypes.c_char,
    "u8": ctypes.c_uint8,
    "i32": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "f32": ctypes.c_float,
    "size": ctypes.c_size_t,
    "pointer": ctypes.c_void_p,
}
_LIBRARIES = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}
_NO_MEMORY = (api.VK_ERROR_OUT_OF_HOST_MEMORY, api.VK_ERROR_OUT_OF_DEVICE_MEMORY)
INSTALL = {
    "darwin": "use wgpu for a Mac's GPU",
    "win32": "install your GPU's driver",
}.get(
    sys.platform,
    "install your GPU's Vulkan driver, or Mesa's software one "
    "(on Debian and Ubuntu: apt install libvulkan1 mesa-vulkan-drivers)",
)


@functools.cache
def ctype(kind: str) -> Any:
    """The ctypes type for a type as `api` spells it."""
    name, _, length = kind.partition("*")
    if length:
        return ctype(name) * int(length)
    if name in _SCALARS:
        return _SCALARS[name]
    members = (member.split(":") for member in api.STRUCTURES[name][1].split())
    fields = [(member, ctype(kind)) for member, kind in members]
    # With slots, a misspelt member is an error and not a new attribute.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ("pointees",)})


def new(name: str, /, **members: Any) -> Any:
    """A structure with its `sType` set. It keeps alive the ctypes objects that it points to."""
    made = ctype(name)()
    made.pointees = list(members.values())
    if (tag := api.STRUCTURES[name][0]) is not None:
        made.sType = tag
    for member, value in members.items():
        is_pointee = member[0] == "p" and member[1] in "pABCDEFGHIJKLMNOPQRSTUVWXYZ"
        setattr(
            made, member, ctypes.addressof(value) if is_pointee and value is not None else value
        )
    return made


def array(kind: str, items: Sequence[Any]) -> Any:
    made = (ctype(kind) * len(items))(*items)
    made.originals = items  # it holds copies, whose pointers these keep valid
    return made


def strings(texts: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def chained(structures: Sequence[Any]) -> Any:
    """Links the structures through `pNext`, and gives the first."""
    for earlier, later in itertools.pairwise(structures):
        earlier.pNext = ctypes.addressof(later)
        earlier.pointees.append(later)
    return structures[0]


def check(result: int, doing: str) -> None:
    if result < 0:
        kind = OutOfMemoryError if result in _NO_MEMORY else DeviceError
        raise kind(f"Vulkan cannot {doing}: {api.ERRORS.get(result, f'error {result}')}")


class Commands:
    """The commands of an instance or a device, as attributes. Each is looked up on first use."""

    def __init__(self, find: Callable[[Any, bytes], int | None], owner: int | None) -> None:
        self._find, self._owner = find, owner

    def _address(self, name: str) -> int:
        if not (address := self._find(self._owner, name.encode())):
            raise DeviceError(f"the Vulkan driver has no {name}")
        return address

    def __getattr__(self, name: str) -> Any:
        if name not in api.COMMANDS:
            raise AttributeError(name)
        command = ctypes.CFUNCTYPE(*map(ctype, api.COMMANDS[name].split()))(self._address(name))
        setattr(self, name, command)
        return command

    def unconverted(self, name: str) -> Any:
        """A command with no result, for the path of a launch: it is called several times faster.

        It keeps the GIL, and takes a Python int as 32 bits, so a handle must be a ctypes object.
        """
        command = ctypes.PYFUNCTYPE(None)(self._address(name))
        command.argtypes = None  # type: ignore[assignment]
        return command

    def make(self, name: str, info: Any, doing: str) -> int:
        """Calls a command of the form `create(device, info, allocator, result)`."""
        made = ctypes.c_uint64()
        check(getattr(self, name)(self._owner, ctypes.byref(info), None, ctypes.byref(made)), doing)
        return made.value

    def listed(self, name: str, kind: str, *args: Any) -> list[Any]:
        """Calls a command that gives a count when asked once, and the items when asked again."""
        command, count = getattr(self, name), ctypes.c_uint32()
        check(command(*args, ctypes.byref(count), None) or 0, f"run {name}")
        blank = functools.partial(new, kind) if kind in api.STRUCTURES else int
        items = array(kind, [blank() for _ in range(count.value)])
        check(command(*args, ctypes.byref(count), items) or 0, f"run {name}")
        return list(items[: count.value])


def load() -> Callable[[Any, bytes], int | None]:
    """The loader's `vkGetInstanceProcAddr`, by which all other commands are found."""
    try:
        find = ctypes.CDLL(_LIBRARIES.get(sys.platform, "libvulkan.so.1")).vkGetInstanceProcAddr
    except OSError:
        raise NoDevice(f"there is no Vulkan loader: {INSTALL}") from None
    find.restype, *find.argtypes = map(ctype, api.COMMANDS["vkGetInstanceProcAddr"].split())
    return find
