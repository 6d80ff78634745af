"""Everyday kernels of every kind, each beside the vendor's library or the roofline.

    case = CASES["matmul"]
    problem = case.problem("tiny")          # shapes and geometry; nothing is allocated
    Trial(problem, client).check(case.kernel(reassociate=True))

Only `Trial` and the references need torch.
"""

import importlib
import pkgutil

from benchmarks.plain.suite import kernels
from benchmarks.plain.suite.cases import (
    ALL_CASES,
    CASES,
    HELD_OUT,
    KINDS,
    SIZES,
    Case,
    Problem,
    select,
)
from benchmarks.plain.suite.trial import Trial, WrongResult

__all__ = [
    "ALL_CASES",
    "CASES",
    "HELD_OUT",
    "KINDS",
    "SIZES",
    "Case",
    "Problem",
    "Trial",
    "WrongResult",
    "select",
]

for _module in pkgutil.iter_modules(kernels.__path__):
    importlib.import_module(f"{kernels.__name__}.{_module.name}")
