"""Fits the weights of the GPU's cost model, `cubepy.schedule`'s `WEIGHTS`, to timings.

python -m benchmarks.plain.calibrate time a.jsonl       # on the GPU; it needs torch
python -m benchmarks.plain.calibrate fit a.jsonl ...    # anywhere; it needs SciPy

The schedules that are timed lie around the model's own choices, so fit and time again in turn.
"""
