"""`cubepy.kernels` beside its peers. The parts without `cpu` need an NVIDIA GPU and torch."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Iterable

import cubepy
from benchmarks import timing
from benchmarks.library.cases import Case
from benchmarks.library.report import PARTS, Row, save, table


def cases(part: str) -> Iterable[Case]:
    module, function = PARTS[part]
    return getattr(importlib.import_module(f"benchmarks.library.{module}"), function)()


def measure(part: str, ready: Iterable[Case]) -> list[Row]:
    is_cpu = part.startswith("cpu")
    device = cubepy.client("cpu" if is_cpu else "cuda").properties.name
    clock, rows = timing.on_cpu if is_cpu else timing.on_gpu, []
    for case in ready:
        seconds = clock({"cubepy": case.ours, **case.peers})
        seconds |= {"roofline": case.roofline} if case.roofline else {}
        facts = {key: getattr(case, key) for key in ("amount", "unit", "group")}
        rows.append(
            {"work": case.work, "part": part, "device": device, **facts}
            | {"targets": dict(case.targets)}
            | {"seconds": {name: float(f"{value:.5g}") for name, value in seconds.items()}}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; or all")
    parser.add_argument("--save", action="store_true", help="update the results and the manual")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]}: choose from {', '.join(PARTS)}")
    for part in options.parts or PARTS:
        rows = measure(part, cases(part))
        print(f"{part}, on {rows[0]['device']}\n\n{table(rows)}", flush=True)
        if options.save:
            save(rows)


if __name__ == "__main__":
    main()
