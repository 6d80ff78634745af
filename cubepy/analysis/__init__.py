"""Analyses of the IR: ranges, strides, uniformity, uses. None changes the function it reads."""
