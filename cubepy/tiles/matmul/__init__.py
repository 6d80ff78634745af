"""Matrix products of tiles, on any target.

Three passes prepare a kernel: `fusion`, `loop_forms` and `instance_order`. Then `portable` lowers
each product, with two kinds of help:

    the arithmetic    a `microkernel`: `tensor_cores` or `register_blocks`
    the operands      `operand_plan` decides which `direct_loads` go through shared memory
                      (`staging`), and which run ahead (`software_pipelining`, `lookahead`)
"""
