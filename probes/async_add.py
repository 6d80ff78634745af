"""A tile kernel under asyncio, on the default client or CUBEPY_DEVICE. Exits with 1 if wrong."""

import asyncio
import sys

from cubepy import Tensor, f32, ops, tile


@tile.kernel(print_ir=True)
def add(z: tile.Partition[f32], x: Tensor[f32], y: Tensor[f32]):
    z.store(tile.load_like(x, z) + tile.load_like(y, z))


async def main() -> int:
    op = add.defer(ops.zeros(32).partition(2), ops.arange(32, f32), ops.ones(32))  # nothing has run
    z, x, y = await asyncio.ensure_future(op.apply(add))  # a launch yields its arguments
    z, x, y = await ops.zip(z, x, y).apply(add)
    z, x, y = await ops.zip(z.unpartition(), x, y).to_host()
    for a, b, total in zip(x, y, z, strict=True):
        print(f"{a:g} + {b:g} = {total:g}")
    return 0 if z.tolist() == list(range(1, 33)) and (x + y == z).all() else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
