"""Prints the suite's rows, and takes their means."""

from __future__ import annotations

import math
import statistics
from typing import Any

from benchmarks.plain.suite.cases import KINDS

Row = dict[str, Any]  # "name", "kind", "is_ragged", and a dictionary for each mode

_OVERALL_TARGETS = {"written": 0.65, "reassociated": 0.78}
_HELD_OUT_TARGET = 0.55  # overall, as written, on CUDA
_SHARES = {"vulkan": 0.9, "wgpu": 0.8}  # of the targets for CUDA
_CPU_TARGET = 0.70
_LEAST_BESIDE_NUMBA, _RAGGED_BESIDE_NUMBA = 0.8, 1.0


def heading(modes: list[str]) -> str:
    columns = "".join(f" |{mode:>13} {'speed':>6} {'first':>5}" for mode in modes)
    return f"{'kernel; µs, and first call in s':<38}{columns} | yardstick, µs"


def line(row: Row, modes: list[str]) -> str:
    cells, yardsticks = [], {}
    for found in (row[mode] for mode in modes):
        if "error" in found:
            cells.append(f"{'FAILED':>26}")
            continue
        first = f"{found['first_call']:5.2f}"
        cells.append(f"{found['seconds'] * 1e6:13.1f} {found['speed']:6.3f} {first}")
        yardsticks[found["yardstick"]] = (
            f"{found['yardstick']} {found['yardstick_seconds'] * 1e6:.0f}"
        )
    return (
        f"{row['kind']:<13}{row['name']:<25} |{' |'.join(cells)} | {', '.join(yardsticks.values())}"
    )


def _speeds(rows: list[Row], mode: str) -> list[float]:
    return [row[mode]["speed"] for row in rows if "speed" in row[mode]]


def _capped_mean(speeds: list[float]) -> float:
    return statistics.geometric_mean(min(speed, 1.0) for speed in speeds)


def means(rows: list[Row], mode: str, is_gpu: bool) -> dict[str, float]:
    """By kind, and "overall". On a GPU that leaves out a figure which the order of sums bounds."""
    found, weights = {}, {}
    for name, kind in KINDS.items():
        if speeds := _speeds([row for row in rows if row["kind"] == name], mode):
            found[name] = _capped_mean(speeds)
            if kind.weight and (kind.targets[mode == "reassociated"] or not is_gpu):
                weights[name] = kind.weight
    if weights:
        logs = [math.log(found[name]) for name in weights]
        found["overall"] = math.exp(statistics.fmean(logs, list(weights.values())))
    return found


def _target(run: dict[str, Any], name: str, mode: str) -> float | None:
    client = run["client"]
    if run["one_core"] or mode not in _OVERALL_TARGETS:
        return None
    if run.get("held_out"):
        has_target = client.startswith("cuda") and (name, mode) == ("overall", "written")
        return _HELD_OUT_TARGET if has_target else None
    if client.startswith("cpu"):
        return _CPU_TARGET if name == "overall" else None
    if client.startswith("wgpu") and name == "products16":
        mode = "written"  # it has no tensor cores
    overall = name == "overall"
    target = _OVERALL_TARGETS[mode] if overall else KINDS[name].targets[mode == "reassociated"]
    return target and target * _SHARES.get(client.partition(":")[0], 1)


def _means_table(run: dict[str, Any]) -> list[str]:
    lines = [f"{'geometric mean':<14}" + "".join(f" |{m:>13} target" for m in run["means"])]
    for name in (*KINDS, "overall"):
        cells = []
        for mode, found in run["means"].items():
            target = _target(run, name, mode)
            mean = f"{found[name]:.3f}" if name in found else ""
            cells.append(f" |{mean:>13} {f'{target:.2f}' if target else '':>6}")
        if any(name in found for found in run["means"].values()):
            lines.append(f"{name:<14}{''.join(cells)}")
    return lines


def _beside_numba(rows: list[Row], mode: str) -> list[str]:
    speeds = {row["name"]: row[mode]["speed"] for row in rows if "speed" in row[mode]}
    slow = [f"{name} {speed:.2f}" for name, speed in speeds.items() if speed < _LEAST_BESIDE_NUMBA]
    lines = [f"{mode}: under {_LEAST_BESIDE_NUMBA} of Numba's speed: {', '.join(slow) or 'none'}"]
    if ragged := _speeds([row for row in rows if row["is_ragged"]], mode):
        lines.append(
            f"{mode}: the {len(ragged)} ragged and divergent kernels have a mean of "
            f"{statistics.geometric_mean(ragged):.2f} (target {_RAGGED_BESIDE_NUMBA}), "
            f"or {_capped_mean(ragged):.2f} with each at most 1"
        )
    return lines


def failures(run: dict[str, Any]) -> list[str]:
    return [
        f"FAILED, and in no mean: {row['name']}, {mode}: {row[mode]['error'][:400]}"
        for row in run["rows"]
        for mode in run["means"]
        if "error" in row[mode]
    ]


def text(run: dict[str, Any]) -> str:
    rows, modes = run["rows"], list(run["means"])
    group = "held-out kernels" if run.get("held_out") else "kernels"
    lines = [f"{run['client']}: {run['device']}; {len(rows)} {group}", *_means_table(run)]
    for mode in modes if run["one_core"] else ():
        lines += _beside_numba(rows, mode)
    firsts = [(r[m]["first_call"], r["name"]) for r in rows for m in modes if "first_call" in r[m]]
    if firsts:
        median, (worst, name) = statistics.median(first for first, _ in firsts), max(firsts)
        lines.append(
            f"first call: median {median:.2f} s (target 0.3), worst {worst:.2f} s (1.5), {name}"
        )
    return "\n".join([*lines, *failures(run)])
