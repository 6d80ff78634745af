"""Hands seeds to worker processes, and outlives any that crash or hang."""

import argparse
import gc
import multiprocessing
import os
import sys
import time
from collections import Counter, deque
from multiprocessing.connection import wait

from tests.fuzz import edges

_PATIENCE = 120  # seconds for one launch, or for shrinking one case


def work(pipe, options):
    """Takes seeds. Says what it is about to do, so that a crash can be blamed on it."""
    from tests.fuzz import harness

    clients = [harness.open_client(name) for name in options.clients.split(",")]
    explained = set()
    gc.freeze()
    gc.set_threshold(100_000)  # compiling makes many small objects
    pipe.send(("ready", Counter()))
    for seed, may_shrink in iter(pipe.recv, None):
        counts = Counter()
        judge = harness.Judge(options.family, harness.FAMILIES[options.family](seed), counts)
        for client, variant in harness.schedule(seed, clients, options.all_variants):
            doing = f"seed {seed} on {client.name}, {variant}"
            pipe.send(("doing", f"{doing}\n{judge.case.describe()}"))
            if failure := judge(client, variant):
                last_line = failure.details.strip().rpartition("\n")[2]
                pipe.send(("failed", f"{doing}: {failure.kind}: {last_line}"))
                if may_shrink and failure.kind not in explained:
                    explained.update({failure.kind} - {"wrong result"})
                    case, failure = harness.shrink(options.family, seed, client, variant, failure)
                    pipe.send(("shrunk", f"{doing}\n{case.describe()}\n{failure.details}\n"))
                    may_shrink = False
                client.sync()  # a lost device ends this worker, and a new one starts
        pipe.send(("ready", counts))


class Worker:
    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(theirs, options), daemon=True)
        self.process.start()
        theirs.close()
        self.seed, self.doing, self.heard = None, "starting", time.monotonic()

    def receive(self):
        self.heard = time.monotonic()
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return "died", f"CRASH (exit code {self.process.exitcode}) at {self.doing}\n"


def run(options):
    default = f"0:{edges.KERNELS if options.family == 'edges' else 100}"
    first, _, last = (options.seeds or default).partition(":")
    seeds = deque(range(int(first), int(last or int(first) + 1)))
    workers = [Worker(options) for _ in range(min(options.jobs, len(seeds)))]
    counts, failed, done, start = Counter(), set(), 0, time.monotonic()
    while workers:
        heard = wait([worker.pipe for worker in workers], timeout=1)
        for worker in list(workers):
            if worker.pipe not in heard:
                if time.monotonic() - worker.heard > options.patience:
                    worker.process.kill()
                continue
            event, content = worker.receive()
            if event == "doing":
                worker.doing = content
            elif event != "ready":
                print(f"FAILED {content}" if event == "failed" else content, flush=True)
                if worker.seed is None:
                    sys.exit("a worker could not start")
                failed.add(worker.seed)
            if event not in ("ready", "died"):
                continue
            if worker.seed is not None and (done := done + 1) % 500 == 0:
                print(f"... {done} kernels, {len(failed)} failed", flush=True)
            if time.monotonic() - start > options.seconds:
                seeds.clear()
            if event == "died":
                workers.remove(worker)
                workers += [Worker(options)] if seeds else []
                continue
            counts += content
            if seeds:
                worker.seed = seeds.popleft()
                worker.doing = f"seed {worker.seed}"
                worker.pipe.send((worker.seed, len(failed) < options.shrink))
            else:
                worker.pipe.send(None)
                workers.remove(worker)
    for name, count in sorted(counts.items()):
        print(f"{count:7} {name}")
    took = time.monotonic() - start
    print(
        f"{done} kernels on {options.clients} in {took:.0f} s; {len(failed)} failed",
        *sorted(failed),
    )
    return bool(failed)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    add = parser.add_argument
    add("--seeds", metavar="A:B", help="from A, up to but not B; 0:100, or all of the edges' grid")
    add("--clients", default="cpu,wgpu,debug")
    add("--jobs", type=int, default=1)
    families = "language", "promotions", "edges", "shapes", "nests", "tiles", "number_types"
    families += ("views", "matrices", "idioms")
    add("--family", choices=families, default="language")
    add("--all-variants", action="store_true", help="all four on each client, not one in turn")
    add("--shrink", type=int, default=5, metavar="N", help="shrink the first N failures")
    add("--seconds", type=float, default=float("inf"), help="start no seed after this long")
    add("--patience", type=float, default=_PATIENCE, help="seconds before a worker counts as hung")
    # Each kernel runs once, so caches would only fill the disk.
    os.environ.update(CUBEPY_CACHE="0", MESA_SHADER_CACHE_DISABLE="true", CUDA_CACHE_DISABLE="1")
    sys.exit(run(parser.parse_args()))
