"""Built-ins for CUDA's clusters, cooperative launches and dependent launches."""

from __future__ import annotations

from typing import Any

from cubepy.lang.intrinsics import kernel_only
from cubepy.lang.positions import Position


class ClusterPosition(Position):
    """On a client with no clusters, each cube is a cluster of one."""


def _position(name: str) -> Any:
    return ClusterPosition(name, name, None)


CLUSTER_POS: int = _position("CLUSTER_POS")
CLUSTER_DIM: int = _position("CLUSTER_DIM")
CUBE_POS_CLUSTER: int = _position("CUBE_POS_CLUSTER")


@kernel_only
def sync_cluster() -> None:
    """Waits for all the cluster's units, and orders their shared and global memory."""


@kernel_only
def cluster_shared(array: Any, rank: int) -> Any:
    """A shared array as the cube with `CUBE_POS_CLUSTER == rank` has it."""


@kernel_only
def sync_grid() -> None:
    """Waits for all the launch's units, and orders their memory. It needs `cooperative=True`."""


@kernel_only
def wait_for_previous_kernel() -> None:
    """Under `programmatic_serialization`, waits until the kernel before this one has finished."""


@kernel_only
def release_next_kernel() -> None:
    """Lets a following kernel with `programmatic_serialization` start early."""


@kernel_only
def inline_ptx(code: str, *operands: Any, returns: Any = None) -> Any:
    """Runs PTX. In it `$0`, `$1`... are the results, then the operands.

    `returns` is a type, a tuple of types, or None. An array operand is its address.
    """
