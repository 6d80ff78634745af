"""Makes the tables and the chart of docs/performance.md from benchmarks/results.json."""

from __future__ import annotations

import json
import re
import textwrap
from pathlib import Path
from typing import Any

from benchmarks.plain_sweep import is_slower

VERSION = 1
RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
_BETWEEN_MARKS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_TITLES = {"cuda": "CUDA", "wgpu": "wgpu", "cpu": "CPU"}
_PEERS = {"numpy": "NumPy", "numba": "Numba", "warp": "Warp", "taichi": "Taichi"}
_LEVEL_ON_CPU = 0.95  # its timings are too noisy to tell this from 1


def load(path: Path = RESULTS) -> dict[str, Any]:
    if not path.exists():
        return {"version": VERSION, "clients": {}}
    results: dict[str, Any] = json.loads(path.read_text())
    if results.get("version") != VERSION:
        raise SystemExit(f"{path} has version {results.get('version')}, not {VERSION}")
    return results


def dumps(results: dict[str, Any]) -> str:
    """One measurement to a line, to five figures."""
    short = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    return json.dumps(short).replace('{"kernel"', '\n{"kernel"').replace(" \n", "\n") + "\n"


def ratio(row: dict[str, Any]) -> float:
    return float(row["seconds"]["peer"] / row["seconds"]["checked"])


def _meets(kind: str, row: dict[str, Any]) -> bool:
    level = _LEVEL_ON_CPU if kind == "cpu" and row["target"] == 1 else 1
    return bool(round(ratio(row), 2) >= round(level * row["target"], 2))


def table(kind: str, results: dict[str, Any]) -> str:
    lines = [
        f"### {_TITLES[kind]}: {results['device']}\n",
        *([textwrap.fill(results["note"], 100) + "\n"] if results.get("note") else []),
        "| kernel | ms | GB/s | peer | speed over the peer's | target | checked over unchecked |",
        "| --- | --: | --: | --- | --: | --: | --: |",
    ]
    for row in results["rows"]:
        checked, unchecked = row["seconds"]["checked"], row["seconds"].get("unchecked")
        cells = [
            row["kernel"],
            f"{checked * 1e3:.3g}",
            f"{row['bytes'] / checked / 1e9:.0f}" if "bytes" in row else "",
            _PEERS.get(row["peer"], row["peer"]),
            f"{ratio(row):.2f}" + ("" if _meets(kind, row) else " (short)"),
            f"{row['target']:.2f}",
            f"{unchecked / checked:.2f}" if unchecked else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def sweep_text(kind: str, rows: list[dict[str, Any]]) -> str:
    slower = list(filter(is_slower, rows))
    lines = [
        f"On {_TITLES[kind]}, {len(slower)} of {len(rows)} launches are slower than with "
        f"`optimize=False` by more than 5% plus 2 µs{':' if slower else '.'}"
    ]
    if slower:
        lines += ["\n| kernel | items | µs | µs as written |", "| --- | --- | --: | --: |"]
    for row in slower:
        times = " | ".join(f"{row[key] * 1e6:.1f}" for key in ("seconds", "as_written"))
        lines.append(f"| {row['kernel']} | {row['items']} | {times} |")
    return "\n".join(lines) + "\n"


def page(text: str, results: dict[str, Any]) -> str:
    """The page, with its generated part brought up to date."""
    parts = [f"![Speed over the peer's, for each kernel and client]({CHART.name})\n"]
    for kind in _TITLES:
        found = results["clients"].get(kind, {})
        parts += [table(kind, found)] if "rows" in found else []
        parts += [sweep_text(kind, found["sweep"])] if "sweep" in found else []
        if "sweep" not in found and kind != "cpu":
            parts.append(
                f"The sweep against `optimize=False` is not yet measured on {_TITLES[kind]}.\n"
            )
    return _BETWEEN_MARKS.sub(lambda _: "\n".join(["", *parts, ""]), text)


def draw(results: dict[str, Any]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cubepy", "font.size": 9})
    shown = [kind for kind in _TITLES if "rows" in results["clients"].get(kind, {})]
    counts = [len(results["clients"][kind]["rows"]) for kind in shown]
    figure = Figure(figsize=(8, 0.2 * sum(counts) + 0.8 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), squeeze=False, height_ratios=counts)[:, 0]
    for kind, axes in zip(shown, panels, strict=True):
        found = results["clients"][kind]
        names, rows = [row["kernel"] for row in found["rows"]], found["rows"]
        colours = ["#3572a5" if _meets(kind, row) else "#d9822b" for row in rows]
        bars = axes.barh(names, list(map(ratio, rows)), color=colours)
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
        axes.plot([row["target"] for row in rows], names, "k|", markersize=11)
        axes.set_title(f"{_TITLES[kind]}: {found['device']}", loc="left")
        axes.margins(y=0.01)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("speed over the peer's, checked; the mark is the target", fontsize=9)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    PAGE.write_text(page(PAGE.read_text(), load()))
    draw(load())
