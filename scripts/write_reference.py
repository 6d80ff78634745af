"""Writes docs/reference.md from the public names, their signatures and their docstrings."""

import importlib
import inspect
import itertools
import re
from pathlib import Path

import cubepy

PAGE = Path(__file__).parent.parent / "docs/reference.md"
HEAD = """# Reference

Every public name. Anything else is private, and may change. `python -m scripts.write_reference`
writes this page from the docstrings, which `help()` shows in full.
"""
MODULES = {
    "tile": "tiles",
    "cmma": "cmma",
    "kernels": "library",
    "ops": "runtime",
    "cuda": "cuda",
    "cache": "cache",
    "torch": "pytorch",
    "dask": "dask",
}
# By the start of the module that defines a name: its section, and the page that says more.
SECTIONS = {
    ("kernel", "launch.launcher", "launch.export"): ("Kernels", "runtime"),
    ("lang.types", "lang.structs", "ir"): ("Types", "language"),
    ("lang.positions", "lang.intrinsics"): ("In kernels", "language"),
    ("lang.maths",): ("Maths", "maths"),
    ("lang.cuda",): ("In kernels on CUDA", "cuda"),
    ("runtime",): ("Clients, tensors and streams", "runtime"),
    ("errors",): ("Errors", "debugging"),
    ("",): ("Tuning, profiling and exports", "tuning"),
}
# These have no docstrings of their own.
VALUES = {
    r"[iu]\d+": "Integers. Calling one casts.",
    r"b?f\d+": "Floats. Calling one casts.",
    r"f8e\dm\d": "Floats that are stored in a byte and computed in `f32`. Calling one casts.",
    r"c\d+": "Complex numbers. Calling one casts.",
    "[FIN]": "Any float, integer or number type, bound from the arguments.",
    "Comptime": "`Comptime[T]` is a parameter that is known when the kernel compiles.",
    "ABSOLUTE_POS.*": "The unit among all units.",
    "UNIT_POS(_[XYZ])?": "The unit in its cube.",
    "CUBE_DIM.*": "The units in a cube; comptime.",
    "CUBE_POS(_[XYZ])?": "The cube in the launch.",
    "CUBE_COUNT.*": "The cubes in the launch.",
    "UNIT_POS_PLANE": "The unit in its plane.",
    "PLANE_DIM": "The units in a plane.",
    "PLANE_POS": "The plane in its cube.",
    "(max|min)imum": "NumPy's.",
    "CLUSTER_POS": "The cluster in the launch.",
    "CLUSTER_DIM": "The cubes in a cluster; comptime.",
    "CUBE_POS_CLUSTER": "The cube in its cluster.",
}


def value_summary(name):
    return next((text for pattern, text in VALUES.items() if re.fullmatch(pattern, name)), None)


def summary(thing):
    text = thing.__doc__ if isinstance(thing, type) else inspect.getdoc(thing)
    return " ".join((text or "").split("\n\n")[0].split()).replace("|", r"\|")


def call(name, function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    bare = inspect.Signature([p for p in parameters if p.name not in ("self", "cls")])
    return name + re.sub(r"<class '(\w+)'>", r"\1", str(bare))


def members(name, cls):
    """Its methods and properties, from cubepy's own base classes too."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("cubepy.")]
    for key in sorted({key for base in own for key in vars(base) if key[0] != "_"}):
        member = inspect.getattr_static(cls, key)
        member = getattr(member, "__func__", member)
        if inspect.isfunction(member):
            yield f"`{call(f'{name}.{key}', member)}`", summary(member)
        elif isinstance(member, property):
            yield f"`{name}.{key}`", summary(member)


def rows(module, names):
    for text, alike in itertools.groupby(sorted(names, key=sort_key), value_summary):
        if text:
            yield ", ".join(f"`{name}`" for name in alike), text
            continue
        for name in alike:
            if isinstance(thing := getattr(module, name), type):
                yield f"**`{name}`**", summary(thing)
                yield from members(name, thing)
            else:
                yield f"`{call(name, thing)}`", summary(thing)


def sort_key(name):
    bits = int(re.sub(r"\D", "", name) or 0)
    text = value_summary(name)
    return (0, [*VALUES.values()].index(text), re.sub(r"\d", "", name), bits) if text else (1, name)


def section(title, page, module, names, note=""):
    table = [f"| {name} | {text} |" for name, text in rows(module, names)]
    more = f"More in [{page}]({page}.md).{note}"
    return "\n".join([f"## {title}\n", more, "", "| name | meaning |", "| --- | --- |", *table, ""])


def home(name):
    thing = getattr(cubepy, name)
    module = "lang.types" if name == "Comptime" else thing.__module__.removeprefix("cubepy.")
    return next(key for key in SECTIONS if module.startswith(key))


def text():
    names = [name for name in cubepy.__all__ if name not in MODULES]
    parts = [HEAD]
    for key, (title, page) in SECTIONS.items():
        parts.append(section(title, page, cubepy, [name for name in names if home(name) == key]))
    for name, page in MODULES.items():
        module = importlib.import_module(f"cubepy.{name}")
        both = [n for n in module.__all__ if getattr(cubepy, n, None) is getattr(module, n)]
        note = f" It also has cubepy's {', '.join(f'`{n}`' for n in both)}." * bool(both)
        own = [n for n in module.__all__ if n not in both]
        parts.append(section(f"`cubepy.{name}`", page, module, own, note))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
