"""What the interpreter reports, beyond the faults of a checked launch."""

from __future__ import annotations

from cubepy.errors import CubeError
from cubepy.ir.nodes import Op


class UndefinedBehavior(CubeError):
    """The kernel did something whose result differs between devices, or between runs."""


class Findings:
    """Keeps the first thing that went wrong in a launch. The launch runs on to its end."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.first: CubeError | None = None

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
