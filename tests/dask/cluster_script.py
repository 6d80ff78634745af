"""Runs a stencil on two worker processes, kills one part-way, and prints what it saw."""

import json
import os
import time

import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster, futures_of

import cubepy
from cubepy import ABSOLUTE_POS, Array, F, cube, f32
from cubepy.dask.device_locks import own_client

DEVICES = ("cpu", "debug")  # two that every machine has


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def held_back(block, gate, block_id):
    wait_until(lambda: block_id[0] < 6 or os.path.exists(gate))
    return block


def devices(client):
    return dict(client.run(lambda: (os.getpid(), own_client(DEVICES).name)).values())


def main(client):
    @cubepy.struct
    class Weights:
        side: f32
        centre: f32

    @cube
    def clamped(x, i):
        return x[min(max(i, 0), len(x) - 1)]

    @cube(launch=True)
    def blur(x: Array[F], out: Array[F], w: Weights):
        i = ABSOLUTE_POS
        out[i] = w.side * (clamped(x, i - 1) + clamped(x, i + 1)) + w.centre * x[i] + OFFSET

    @cube(launch=True)
    def overrun(x: Array[F], out: Array[F]):
        out[ABSOLUTE_POS] = x[ABSOLUTE_POS + 1]

    data, gate = np.arange(480, dtype=np.float32) ** 2 % 101, os.path.abspath("gate")
    x = da.from_array(data, 40)
    slow = x.map_blocks(held_back, gate, meta=x._meta)
    result = cubepy.dask.map_blocks(blur, slow, Weights(1, 2), depth=1, device=DEVICES).persist()
    futures, before = futures_of(result), devices(client)
    wait_until(lambda: any(future.done() for future in futures))
    finished = [future for future in futures if future.done()]
    (holder, *_), *_ = client.who_has(finished).values()
    psutil.Process(client.run(os.getpid, workers=[holder])[holder]).kill()
    wait_until(lambda: holder not in client.nthreads())
    open(gate, "x").close()
    padded = np.pad(data, 1, "edge")
    is_right = np.array_equal(result.compute(), padded[:-2] + padded[2:] + 2 * data + 5)
    client.wait_for_workers(2)
    try:
        fault = str(cubepy.dask.map_blocks(overrun, x, device=DEVICES).compute())
    except IndexError as error:
        fault = str(error)
    return {
        "blocks": len(futures),
        "done_at_the_kill": len(finished),
        "is_right": is_right,
        "fault": fault,
        "devices_before": before,
        "devices_after": devices(client),
    }


if __name__ == "__main__":
    OFFSET = 5  # which the workers, importing this file, do not get
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=8, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        print(json.dumps(main(client)))
