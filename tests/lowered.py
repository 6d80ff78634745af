"""The IR of a kernel that is given as a few lines of text."""

import dataclasses
import textwrap

import numpy as np

import cubepy
from cubepy.codegen.targets import ptx_target
from cubepy.compiler import driver
from tests.fuzz.cases import Case
from tests.fuzz.harness import load

_HEAD = """@kernel_options
def kernel(x: Array[i32], y: Array[i32], t: Tensor[i32], f: Array[f32], n: int):
    i = ABSOLUTE_POS
"""


def lowered(body, checked=True):
    kernel = load(Case(_HEAD + textwrap.indent(body, "    ") + "\n", (4,), (64,), {}, []))
    client = cubepy.client("debug")
    tensors = [client.zeros(shape, np.int32) for shape in (4, 4, (2, 2))]
    launcher = kernel.configure(4, 64, client=client)
    request = launcher._dispatcher.request(launcher, [*tensors, client.zeros(4), 1])[1]
    request = dataclasses.replace(request, checked=checked, target=ptx_target("sm_90"))
    return driver.lower(request, plain_updates=True)[0]


def named(function, *names):
    return [op for op in function.walk() if op.name in names]
