"""Runs a few statements as a kernel and as Python, on the same arrays."""

import re
import textwrap

import numpy as np

from tests.frontend.tools import define

RANDOM = np.random.default_rng(0)


def whole_numbers(*shape, dtype=np.float32):
    """Their sums and products are exact, in any order."""
    return RANDOM.integers(-9, 10, shape).astype(dtype)


ARGUMENTS = {
    **{name: whole_numbers(7) for name in "xy"},
    **{name: whole_numbers(5, 7) for name in "ab"},
    "sq": whole_numbers(4, 4),
    "cube3": whole_numbers(3, 5, 7),
    "long": whole_numbers(1100),
    "wide": whole_numbers(35, 36),
    "n": whole_numbers(7, dtype=np.int32),
    "small": RANDOM.integers(0, 256, (4, 8)).astype(np.uint8),
    "half": whole_numbers(8, dtype=np.float16),
    "col": np.array([3, 0, 4, 4, 1, 2], np.int32),
    "out": np.zeros((7, 7), np.float32),
    **{"i": 1, "j": 3},
}
_ANNOTATIONS = {int: "int", float: "float", np.ndarray: "Tensor"}


def prepared(body, **given):
    """The kernel, the same as a Python function, and its arguments. The body starts on line 3."""
    body = textwrap.dedent(body).strip("\n").replace("; ", "\n")
    used = set(re.findall(r"\w+", body))
    arguments = {name: value for name, value in (ARGUMENTS | given).items() if name in used}
    head = ", ".join(f"{name}: {_ANNOTATIONS[type(value)]}" for name, value in arguments.items())
    source = f"@cube(launch_unchecked=True)\ndef kernel({head}):\n{textwrap.indent(body, '    ')}"
    kernel = define(source)["kernel"]
    return kernel, kernel._function, arguments


def copies(arguments):
    return {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


def launched(client, body, checked=True, **given):
    kernel, _, arguments = prepared(body, **given)
    kernel.forall(1, client=client, checked=checked)(**(found := copies(arguments)))
    return found


def agrees(client, body, checked=True, **given):
    _, function, arguments = prepared(body, **given)
    with np.errstate(all="ignore"):
        function(**(expected := copies(arguments)))
    for name, found in launched(client, body, checked, **given).items():
        np.testing.assert_allclose(found, expected[name], rtol=2e-6, err_msg=f"{name} in {body}")
