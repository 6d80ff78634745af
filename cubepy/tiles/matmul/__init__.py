"""Matrix products of tiles on any target: their operands' staging, pipelining and instructions."""
