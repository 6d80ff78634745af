"""`cubepy.kernels` beside its peers. All parts but `cpu` need an NVIDIA GPU, torch and Triton."""

from __future__ import annotations

import argparse
import importlib
import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cubepy
from benchmarks import timing
from benchmarks.library_cases import Case

VERSION = 1
RESULTS = Path(__file__).with_name("library_results.json")
PAGE = Path(__file__).parent.parent / "docs" / "library.md"
PARTS = {
    "matrices": ("library_matrices", "cases"),
    "f32": ("library_f32", "gpu_cases"),
    "memory": ("library_memory", "cases"),
    "cpu": ("library_f32", "cpu_cases"),
}
_BETWEEN_MARKS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_UNITS = {"GB/s": 1e9, "TFLOP/s": 1e12}

Row = dict[str, Any]


def cases(part: str) -> Iterable[Case]:
    module, function = PARTS[part]
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)()


def measure(part: str, ready: Iterable[Case]) -> list[Row]:
    device = cubepy.client("cpu" if part == "cpu" else "cuda").properties.name
    clock, rows = timing.on_cpu if part == "cpu" else timing.on_gpu, []
    for case in ready:
        seconds = clock({"cubepy": case.ours, **case.peers})
        facts = {key: getattr(case, key) for key in ("amount", "unit", "group")}
        rows.append(
            {"work": case.work, "part": part, "device": device, **facts}
            | {"targets": dict(case.targets)}
            | {"seconds": {name: float(f"{value:.5g}") for name, value in seconds.items()}}
        )
    return rows


def _ratios(row: Row) -> dict[str, tuple[float, float | None]]:
    """Our speed over each peer's, and its target. Of "Triton, 4 warps" and the like, the best."""
    found, ours = {}, row["seconds"]["cubepy"]
    for name, seconds in sorted(row["seconds"].items(), key=lambda pair: -pair[1]):
        if name != "cubepy":
            found[name.partition(",")[0]] = (seconds / ours, row["targets"].get(name))
    return dict(sorted(found.items(), key=lambda pair: pair[0] == "Triton"))


def _line(cells: list[str], ratios: dict[str, tuple[float, float | None]]) -> str:
    speeds = [
        f"{name} {ratio:.2f}" + " (short)" * (round(ratio, 2) < (target or 0))
        for name, (ratio, target) in ratios.items()
    ]
    targets = dict.fromkeys(f"{target:.2f}" for _, target in ratios.values() if target)
    return f"| {' | '.join([*cells, ', '.join(speeds), ', '.join(targets)])} |"


def table(rows: list[Row]) -> str:
    lines = [
        "| work | ms | rate | speed over the peer's | target |",
        "| --- | --: | --: | --- | --- |",
    ]
    for row in rows:
        seconds, ratios = row["seconds"]["cubepy"], _ratios(row)
        rate = row["amount"] / seconds / _UNITS[row["unit"]]
        cells = [
            row["work"],
            f"{seconds * 1e3:.3g}",
            f"{rate:.{4 if rate >= 1000 else 3}g} {row['unit']}",
        ]
        if not row["group"]:
            lines.append(_line(cells, ratios))
            continue
        lines.append(_line(cells, {name: (ratio, None) for name, (ratio, _) in ratios.items()}))
        members = [other for other in rows if other["group"] == row["group"]]
        if row is members[-1]:
            means = {
                name: (statistics.geometric_mean(_ratios(m)[name][0] for m in members), target)
                for name, (_, target) in ratios.items()
                if all(name in _ratios(member) for member in members)
            }
            lines.append(
                _line([f"{row['group']}: geometric mean of {len(members)}", "", ""], means)
            )
    return "\n".join(lines) + "\n"


def load() -> list[Row]:
    results = json.loads(RESULTS.read_text())
    if results.get("version") != VERSION:
        raise SystemExit(f"{RESULTS} has version {results.get('version')}, not {VERSION}")
    return results["rows"]


def page(text: str, rows: list[Row]) -> str:
    """The page, with its generated part brought up to date."""
    parts = [
        f"On {device}:\n\n{table([row for row in rows if row['device'] == device])}"
        for device in dict.fromkeys(row["device"] for row in rows)
    ]
    return _BETWEEN_MARKS.sub(lambda _: "\n".join(["", *parts, ""]), text)


def save(rows: list[Row]) -> None:
    """They replace the earlier rows of their parts."""
    parts = {row["part"] for row in rows}
    rows = rows + [row for row in load() if row["part"] not in parts]
    rows.sort(key=lambda row: list(PARTS).index(row["part"]))
    listed = ",\n".join(map(json.dumps, rows))
    RESULTS.write_text(f'{{"version": {VERSION}, "rows": [\n{listed}\n]}}\n')
    PAGE.write_text(page(PAGE.read_text(), rows))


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
