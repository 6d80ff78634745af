"""Makes the tables and the chart of docs/performance.md from benchmarks/plain/results.json."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from benchmarks.plain.sweep import is_slower

VERSION = 2
RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
_BETWEEN_MARKS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_TITLES = {"cuda": "CUDA", "wgpu": "wgpu", "cpu": "CPU"}
_PEERS = {"numpy": "NumPy", "numba": "Numba", "warp": "Warp", "taichi": "Taichi"}
_CHART_ENDS = {"cuda": 1.5, "wgpu": 1.5, "cpu": 4}
_LEVEL_ON_CPU = 0.95  # its timings are too noisy to tell this from 1


def load(path: Path = RESULTS) -> dict[str, Any]:
    if not path.exists():
        return {"version": VERSION, "runs": []}
    results: dict[str, Any] = json.loads(path.read_text())
    if results.get("version") != VERSION:
        raise SystemExit(f"{path} has version {results.get('version')}, not {VERSION}")
    return results


def save(run: dict[str, Any], path: Path = RESULTS) -> None:
    """Replaces what the file has of that client and device. One measurement goes on each line."""
    results = load(path)
    runs = {_title(known): known for known in results["runs"]}
    runs[_title(run)] = runs.get(_title(run), {}) | run
    results["runs"] = sorted(runs.values(), key=lambda r: list(_TITLES).index(r["client"]))
    short = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    text = json.dumps(short).replace('{"kernel"', '\n{"kernel"').replace(" \n", "\n")
    path.write_text(text + "\n")


def _title(run: dict[str, Any]) -> str:
    return f"{_TITLES[run['client']]}: {run['device']}"


def ratio(row: dict[str, Any]) -> float:
    return float(row["seconds"]["peer"] / row["seconds"]["checked"])


def _meets(kind: str, row: dict[str, Any]) -> bool:
    level = _LEVEL_ON_CPU if kind == "cpu" and row["target"] == 1 else 1
    return bool(round(ratio(row), 2) >= round(level * row["target"], 2))


def _table(kind: str, rows: list[dict[str, Any]]) -> str:
    others = "other peers, ms" if kind == "cpu" else "GB/s"
    lines = [
        "| kernel | ms | peer | speed over the peer's | target | checked over unchecked "
        f"| {others} |",
        "| --- | --: | --- | --: | --: | --: | --: |",
    ]
    for row in rows:
        checked, unchecked = row["seconds"]["checked"], row["seconds"].get("unchecked")
        slower = [(p, seconds) for p, seconds in row.get("peers", {}).items() if p != row["peer"]]
        cells = [
            row["kernel"],
            f"{checked * 1e3:.3g}",
            _PEERS.get(row["peer"], row["peer"]),
            f"{ratio(row):.2f}" + ("" if _meets(kind, row) else " (short)"),
            f"{row['target']:.2f}",
            f"{unchecked / checked:.2f}" if unchecked else "",
            ", ".join(f"{_PEERS[peer]} {seconds * 1e3:.3g}" for peer, seconds in slower)
            if kind == "cpu"
            else f"{row['bytes'] / checked / 1e9:.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _sweep_text(rows: list[dict[str, Any]]) -> str:
    slower = list(filter(is_slower, rows))
    lines = [
        f"In the sweep, {len(slower) or 'none'} of {len(rows)} launches are slower than with "
        f"`optimize=False` by more than 5% plus 2 µs{':' if slower else '.'}"
    ]
    if slower:
        lines += ["\n| kernel | items | µs | µs as written |", "| --- | --- | --: | --: |"]
    for row in slower:
        times = " | ".join(f"{row[key] * 1e6:.1f}" for key in ("seconds", "as_written"))
        lines.append(f"| {row['kernel']} | {row['items']} | {times} |")
    return "\n".join(lines) + "\n"


def section(run: dict[str, Any]) -> str:
    parts = [f"### {_title(run)}\n"]
    parts += [_table(run["client"], run["rows"])] if "rows" in run else []
    parts += [_sweep_text(run["sweep"])] if "sweep" in run else []
    return "\n".join(parts)


def page(text: str, results: dict[str, Any]) -> str:
    """The page, with its generated part brought up to date."""
    chart = f"![Speed over the peer's, for each kernel and client]({CHART.name})\n"
    parts = ["", chart, *map(section, results["runs"]), ""]
    return _BETWEEN_MARKS.sub(lambda _: "\n".join(parts), text)


def draw(results: dict[str, Any]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cubepy", "font.size": 8})
    fastest = {}  # of each client's runs, the one with the quickest peer
    timed = [run for run in results["runs"] if "rows" in run]
    for run in sorted(timed, key=lambda run: -run["rows"][0]["seconds"]["peer"]):
        fastest[run["client"]] = run
    shown = [fastest[kind] for kind in _TITLES if kind in fastest]
    figure = Figure(figsize=(11, 3.8), layout="constrained", facecolor="white")
    earlier = None
    for run, axes in zip(shown, figure.subplots(1, len(shown), squeeze=False)[0], strict=True):
        kind, rows = run["client"], run["rows"]
        names, most = [row["kernel"] for row in rows], _CHART_ENDS[kind]
        colours = ["#9cc3e6" if _meets(kind, row) else "#f0b070" for row in rows]
        axes.barh(names, [min(ratio(row), most) for row in rows], color=colours)
        for name, row in zip(names, rows, strict=True):
            axes.text(
                most / 50 + row["target"] * (row["target"] < most / 8),
                name,
                f"{ratio(row):.2f}",
                va="center_baseline",
            )
        axes.plot([row["target"] for row in rows], names, "k|", markersize=9)
        axes.axvline(1, color="grey", linewidth=0.5)
        axes.set(xlim=(0, most), ylim=(len(rows) - 0.5, -0.5))
        axes.set_title(_title(run), loc="left", fontsize=9)
        axes.tick_params(left=False, labelleft=names != earlier)
        axes.spines[["top", "right"]].set_visible(False)
        earlier = names
    figure.supxlabel("speed over the peer's, checked; the mark is the target", fontsize=9)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    PAGE.write_text(page(PAGE.read_text(), load()))
    draw(load())
