"""What the cost model knows of a CPU: its registers, its caches, and what takes how many cycles."""

from __future__ import annotations

from typing import NamedTuple

from cubepy.ir.target import Target

CLOCK = 3e9
LINE, L1, L2, L3 = 64, 32 << 10, 512 << 10, 16 << 20  # bytes


class Costs(NamedTuple):
    """In cycles. The defaults are those of an AMD EPYC, with AVX2."""

    # An instruction.
    vector: float = 0.45
    scalar: float = 0.33
    latency: float = 3.5
    load: float = 0.3
    broadcast: float = 0.3  # a load of one item for all lanes
    unaligned: float = 0.3  # a load of a window's items
    store: float = 1.0
    spill: float = 2.0
    address: float = 0.1  # of an access in a loop
    spilled_pointer: float = 0.1
    overlap: float = 1.0  # the share of the lesser of arithmetic and moves that adds to the greater
    # For each lane.
    gather: float = 1.3
    uneven_gather: float = 6.0  # with a mask and a check
    masked_run: float = 0.33
    scatter: float = 3.0
    # For each vector.
    transpose: float = 2.0
    conversion: float = 0.45  # of narrow items, as they are loaded
    widening: float = 2.0  # of 16-bit floats, ahead of their loop
    # Control.
    trip: float = 0.5
    last_trip: float = 0.3  # of an unrolled loop: the share more that it takes
    loop: float = 2.0
    round: float = 1.0
    cube: float = 40
    join: float = 14  # of a value from all lanes
    misprediction: float = 15
    tail: float = 0.5  # cubes for which the other threads wait, at the end
    as_written: float = 1.1  # a factor, for planes that test their guards one by one
    # For each cache line.
    next_line: float = 1.5
    crowded_line: float = 3.0  # where there are more streams than the hardware follows
    panel_line: float = 0.7  # of a panel in the second cache
    far_line: float = 9.0
    far_line_in_l2: float = 3.0
    far_line_in_memory: float = 24.0
    far_store: float = 1.0  # times that, for a line that is written
    stream: float = 6.0  # more, where jammed units each stream along a row
    far_stream: float = 1.0  # more, where jammed units lie many pages apart
    revisited_line: float = 24.0  # whose next items the next cube takes


# Fitted on 16 threads of a Xeon (Emerald Rapids), of which two share each core.
_AVX512 = Costs(
    vector=0.56,
    scalar=0.39,
    latency=7.7,
    load=0.9,
    broadcast=0.21,
    unaligned=0.55,
    store=1.2,
    spill=1.8,
    address=0.29,
    spilled_pointer=0.3,
    overlap=0.38,
    gather=0.7,
    masked_run=3.0,
    scatter=1.9,
    transpose=3.2,
    conversion=1.5,
    widening=2.3,
    trip=0.7,
    last_trip=0.25,
    round=0.6,
    cube=13.0,
    misprediction=10.0,
    tail=0.74,
    next_line=4.8,
    crowded_line=6.8,
    panel_line=0.8,
    far_line=4.6,
    far_line_in_l2=2.9,
    far_line_in_memory=14.0,
    stream=0.0,
    far_store=1.6,
    far_stream=0.65,
    revisited_line=8.5,
)


class Machine(NamedTuple):
    vector: int  # bytes in a register
    registers: int
    threads: int
    costs: Costs

    @classmethod
    def of(cls, target: Target) -> Machine:
        features = target.arch.split()
        vector = 64 if "avx512f" in features else 32 if "avx2" in features else 16
        registers = 32 if vector == 64 or "neon" in features else 16
        costs = _AVX512 if vector == 64 else Costs()
        # Intel's since Sapphire Rapids. AMD's gathers are slow, and microcode slows older Intel's.
        costs = costs._replace(uneven_gather=0.7) if "avx512fp16" in features else costs
        return cls(vector, registers, target.figures.processors, costs)
