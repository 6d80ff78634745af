"""Stream memory operations and graph loops anywhere, and the driver's own calls on CUDA.

Exits with 1 if anything is wrong.
"""

import ctypes
import sys

import numpy as np

import cubepy
from cubepy import Array, Conditional, cube, cuda, i32, u32, wait_value, write_value

VECTOR_ADD = """
.version 7.0
.target sm_70
.address_size 64
.visible .entry vector_add(.param .u64 a, .param .u64 b, .param .u64 out, .param .u32 n) {
    .reg .b32 i, cube, dim, limit;
    .reg .b64 at;
    .reg .f32 x, y;
    .reg .pred beyond;
    mov.u32 i, %tid.x;
    mov.u32 cube, %ctaid.x;
    mov.u32 dim, %ntid.x;
    mad.lo.u32 i, cube, dim, i;
    ld.param.u32 limit, [n];
    setp.ge.u32 beyond, i, limit;
    @beyond ret;
    ld.param.u64 at, [a];
    mad.wide.u32 at, i, 4, at;
    ld.global.f32 x, [at];
    ld.param.u64 at, [b];
    mad.wide.u32 at, i, 4, at;
    ld.global.f32 y, [at];
    add.f32 x, x, y;
    ld.param.u64 at, [out];
    mad.wide.u32 at, i, 4, at;
    st.global.f32 [at], x;
    ret;
}
"""


@cube(launch=True)
def step(counter: Array[i32], limit: i32, more: Conditional):
    counter[0] += 1
    more.set(counter[0] < limit)


def show(what: str, found: object, right: bool) -> bool:
    print(f"[probe] {what}: {found}{'' if right else '  WRONG'}")
    return right


def memory_operations(client: cubepy.Client) -> list[bool]:
    slots, stream = client.zeros(2, u32), client.stream()
    stream.batch_mem_op([write_value(slots, 0, 0xDEADBEEF), write_value(slots, 1, 0xCAFEF00D)])
    stream.sync()
    written = [f"0x{word:08X}" for word in slots.numpy()]

    flag, result, waiter = client.zeros(1, u32), client.zeros(1, u32), client.stream()
    waiter.batch_mem_op([wait_value(flag, 0, 1), write_value(result, 0, 42)])
    held = not waiter.record().done()
    stream.batch_mem_op([write_value(flag, 0, 1)])
    waiter.sync()
    return [
        show("one batch wrote", written, written == ["0xDEADBEEF", "0xCAFEF00D"]),
        show("a stream waited for a value", held, held),
        show("once another released it, it wrote", result.item(), result.item() == 42),
    ]


def graph_loop(client: cubepy.Client) -> list[bool]:
    counter = client.zeros(1, i32)
    with client.graph() as graph:
        more = graph.conditional_handle(default=1)
        with graph.while_(more):
            step[1, 1](counter, 7, more)
    graph.replay()
    return [show("trips of a graph's loop (expect 7)", counter.item(), counter.item() == 7)]


def driver_calls(client: cubepy.Client) -> list[bool]:
    vector_add, n = cuda.Library.load_ptx(VECTOR_ADD, client).kernel("vector_add"), 1000
    a, b = np.random.default_rng(0).standard_normal((2, n), np.float32)
    out = client.zeros(n)
    vector_add[-(-n // 128), 128](client.array(a), client.array(b), out, n)
    figures = {
        "cubes of 128 on a multiprocessor": cuda.max_active_cubes(vector_add, 128),
        "the same, with flags=1": cuda.max_active_cubes(vector_add, 128, flags=1),
        "dynamic shared bytes for each of 2": cuda.available_dynamic_shared(vector_add, 2, 128),
    }
    entry, version = cuda.driver_entry_point("cuDriverGetVersion"), ctypes.c_int()
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(entry.address)(ctypes.byref(version))
    return [
        show("vector_add from PTX text", "as NumPy", np.array_equal(out.numpy(), a + b)),
        *(show(what, figure, figure > 0) for what, figure in figures.items()),
        show("cuDriverGetVersion", version.value, version.value == cuda.driver_version()),
    ]


def main() -> int:
    client = cubepy.client()
    print(f"[probe] on {client.name} ({client.properties.name})")
    results = memory_operations(client) + graph_loop(client)
    if client.name.startswith("cuda"):
        results += driver_calls(client)
    else:
        print("[probe] skipped: PTX, occupancy and entry points need CUDA")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
