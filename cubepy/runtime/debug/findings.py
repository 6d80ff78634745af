"""Collects the errors and warnings of one interpreted launch."""

from __future__ import annotations

import warnings
from typing import Any

from cubepy.errors import CubeError
from cubepy.ir.nodes import Op

# By file, what `warnings` has shown, so that by default each line warns once.
_SHOWN: dict[str, dict[Any, Any]] = {}


class UndefinedBehavior(CubeError):
    """The kernel did something whose result differs between devices, or between runs."""


class Findings:
    """Keeps the first thing that went wrong in a launch. The launch runs on to its end."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.first: CubeError | None = None
        self.warned: dict[Op, str] = {}

    def outcome(self) -> Exception | None:
        """Issues the warnings, and gives the error."""
        for op, message in self.warned.items():
            if at := op.location:
                shown = _SHOWN.setdefault(at.file, {})
                try:
                    warnings.warn_explicit(
                        message, RuntimeWarning, at.file, at.line, registry=shown
                    )
                except RuntimeWarning as error:  # a filter has made it one
                    error.add_note(at.traceback())
                    return self.first or error
        return self.first

    def report(self, problem: str, *events: tuple[str, Op | None], hint: str = "") -> None:
        """Each event says who did what, and where."""
        if self.first:
            return
        lines = [f"{problem}, in kernel {self.kernel}"]
        for text, op in events:
            lines.append(f"{text}:\n{op.location.traceback()}" if op and op.location else text)
        self.first = UndefinedBehavior("\n".join(lines + [f"hint: {hint}"] * bool(hint)))

    def fault(self, error: CubeError, unit: str) -> None:
        if not self.first:
            headline, newline, rest = str(error).partition("\n")
            self.first = type(error)(f"{headline}, by {unit}{newline}{rest}")
