"""Finds weights under which each kernel's fastest schedules are also predicted to be so."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.schedule.costs.model import WEIGHTS, Terms, weigh

_CLOCK = 1.98e9  # an H100's. Another only shifts every prediction alike.
_LEAST = {
    "memory": 1.0,
    "operations": 0.01,
}  # the second stands for compile time, which is not timed
_MOST = {"smoothness": 8.0}
_BASIC_IMPORTANCE = 0.6  # of one basic kernel, against a whole kind of the suite


class Timings:
    """The samples, in groups of one launch each. Times are logarithms."""

    def __init__(self, samples: Sequence[dict[str, Any]]) -> None:
        samples = sorted(samples, key=lambda x: (x["name"], x["reassociate"]))
        labels = [x["name"] + " reassociated" * x["reassociate"] for x in samples]
        self.starts = np.flatnonzero(
            [a != b for a, b in zip(labels, [None, *labels], strict=False)]
        )
        self.counts = np.diff([*self.starts, len(samples)])
        self.labels = [labels[start] for start in self.starts]
        self.terms = Terms(
            *(np.array([x["terms"][name] for x in samples], float) for name in Terms._fields)
        )
        self.measured = np.log([x["seconds"] for x in samples])
        self.lost = self._above_least(self.measured)
        kinds = [samples[start]["kind"] for start in self.starts]
        counts = Counter(kinds)
        self.importance = [_BASIC_IMPORTANCE if x == "basic" else 1 / counts[x] for x in kinds]

    def _above_least(self, values: np.ndarray) -> np.ndarray:
        return values - np.minimum.reduceat(values, self.starts).repeat(self.counts)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts)

    def predicted(self, weights: Terms) -> np.ndarray:
        return np.log(weigh(self.terms, weights)[0] / _CLOCK)

    def loss(self, weights: Terms) -> float:
        """Mostly the time lost by choosing as the model does; a little, the model's errors."""
        predicted = self.predicted(weights)
        errors, behind = predicted - self.measured, self._above_least(predicted)
        within = errors - (self._sums(errors) / self.counts).repeat(self.counts)
        loss = 0.5 * np.hypot(within, 0.05).mean() + 0.15 * np.hypot(errors, 0.1).mean()
        for sharpness in (15, 60):  # a soft choice has a gradient
            odds = np.exp(-sharpness * behind)
            lost = self._sums(odds * np.minimum(self.lost, 1)) / self._sums(odds)
            loss += np.average(lost, weights=self.importance)
        return float(loss)

    def speeds(self, weights: Terms) -> np.ndarray:
        """For each launch: the fastest schedule's time, over that of the model's choice."""
        groups = np.split(self.predicted(weights), self.starts[1:])
        return np.exp(-self.lost[self.starts + [group.argmin() for group in groups]])


def fit(timings: Timings, start: Terms = WEIGHTS) -> Terms:
    """Weights that the timings say little about stay near `start`."""
    from scipy.optimize import minimize

    first = np.log(start)
    found = minimize(
        lambda x: timings.loss(Terms(*np.exp(x))) + 0.001 * np.square(x - first).sum(),
        first,
        method="L-BFGS-B",
        bounds=[np.log([_LEAST.get(x, 1e-6), _MOST.get(x, 1e6)]) for x in Terms._fields],
        options={"maxiter": 150},
    )
    return Terms(*(float(f"{weight:.2g}") for weight in np.exp(found.x)))


def report(samples: Sequence[dict[str, Any]]) -> str:
    timings = Timings(samples)
    weights = fit(timings)
    speeds = timings.speeds(weights)
    before, after = (np.exp(np.log(x).mean()) for x in (timings.speeds(WEIGHTS), speeds))
    lines = [f"The model's choice has {before:.3f} of the best speed now, and {after:.3f} with"]
    lines += ["WEIGHTS = Terms(", *(f"    {k}={v:g}," for k, v in weights._asdict().items()), ")"]
    worst = sorted(zip(speeds, timings.labels, strict=True))[:10]
    return "\n".join([*lines, "It does worst on", *(f"  {x:.2f} {label}" for x, label in worst)])
