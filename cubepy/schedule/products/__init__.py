"""Takes sums of products of 16-bit floats to the tensor cores, by way of the tile compiler.

`recognition` finds them in a nest, after `cleaning`. `views` describes their accesses, `model`
chooses the tiles, and `emit` writes the tile kernel.
"""
