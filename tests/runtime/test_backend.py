"""A client that defines only the required methods gets the rest from `Client`."""

import numpy as np

import cubepy
from cubepy.runtime.client import Client
from cubepy.runtime.cpu.client import CpuClient


class Minimal(Client):
    _new_block, _clear = CpuClient._new_block, CpuClient._clear
    _upload, _download = CpuClient._upload, CpuClient._download


def test_it_copies_fills_and_counts_through_the_host():
    client = Minimal("minimal:0", cubepy.client("debug")._target, "minimal", False, 1 << 20)
    x, expected = client.arange(12).reshape(3, 4), np.arange(12).reshape(3, 4)
    for items in (x, expected):
        items[:, 1:] = items[::-1, :3]
        items[1, ::2] = -1
    assert x.T.contiguous().tolist() == expected.T.tolist()
