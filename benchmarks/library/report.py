"""Makes the tables of docs/library.md from the results."""

from __future__ import annotations

import json
import re
import statistics
from pathlib import Path
from typing import Any

VERSION = 1
RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs" / "library.md"
PARTS = {
    "matrices": ("matrices", "cases"),
    "f32": ("f32", "gpu_cases"),
    "memory": ("memory", "cases"),
    "layers": ("serving", "layer_cases"),
    "serving": ("serving", "cases"),
    "science": ("science", "cases"),
    "tokens": ("tokens", "gpu_cases"),
    "cpu": ("f32", "cpu_cases"),
    "cpu-science": ("cpu_science", "cases"),
    "cpu-tokens": ("tokens", "cpu_cases"),
}
_BETWEEN_MARKS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_UNITS = {"GB/s": 1e9, "TFLOP/s": 1e12}

Row = dict[str, Any]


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
