"""Launches that start while the kernel before them runs, which hides some 1.5 µs on Hopper."""

from __future__ import annotations

from typing import Any

from cubepy import Client, cube, release_next_kernel, wait_for_previous_kernel


@cube
def take_turn() -> None:
    """A kernel that `overlapping` launches must call this before it touches any tensor."""
    wait_for_previous_kernel()
    release_next_kernel()


def overlapping(
    client: Client, kernel: Any, count: int, dim: int | tuple[int, ...], **attributes: Any
) -> Any:
    """A launcher of `count` cubes of `dim` units. It is unchecked, unless `attributes` say so."""
    can_overlap = "clusters" in client.properties.features
    usual = {"checked": False, "programmatic_serialization": can_overlap}
    return kernel.configure(count, dim, **usual | attributes)
