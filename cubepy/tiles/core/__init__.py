"""The tile compiler apart from matrix products: it gives each tile a layout, then lowers it.

`varying_bits` finds which values are tiles, `layout_assignment` chooses their layouts, and
`lowering` emits the code for units. `matmul_interface` is where the lowering of products plugs in.
"""
