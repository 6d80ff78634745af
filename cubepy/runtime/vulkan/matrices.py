"""Finds the device's cooperative matrices, and which lane holds each of their elements.

Vulkan leaves that to the driver, so one small kernel asks. It loads matrices whose elements are
their own rows and columns, and writes out what each lane got. It then multiplies two matrices whose
product numbers its own elements. A product is used only if all the answers are linear layouts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from cubepy.codegen.abi import plan_launch
from cubepy.codegen.targets import backend_for
from cubepy.ir.builder import Builder
from cubepy.ir.cooperative import LEFT, RESULT, RIGHT, CooperativeProduct
from cubepy.ir.facts import Grid
from cubepy.ir.layouts import LANE_BITS, Layout
from cubepy.ir.mma import ROWS
from cubepy.ir.nodes import Buffer, Function, Value, const
from cubepy.ir.reports import Reports
from cubepy.ir.target import Target
from cubepy.ir.tiles import bits_of
from cubepy.ir.types import DType, bf16, f16, i8, i32, u8, u32
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.vulkan import api
from cubepy.runtime.vulkan.adapters import Adapter
from cubepy.runtime.vulkan.device import Device
from cubepy.runtime.vulkan.pipelines import Pipeline

# By the type of the factors, then that of the sums.
_TYPES = {
    (api.VK_COMPONENT_TYPE_FLOAT16_KHR, api.VK_COMPONENT_TYPE_FLOAT32_KHR): f16,
    (api.VK_COMPONENT_TYPE_BFLOAT16_KHR, api.VK_COMPONENT_TYPE_FLOAT32_KHR): bf16,
    (api.VK_COMPONENT_TYPE_SINT8_KHR, api.VK_COMPONENT_TYPE_SINT32_KHR): i8,
    (api.VK_COMPONENT_TYPE_UINT8_KHR, api.VK_COMPONENT_TYPE_UINT32_KHR): u8,
}
_SIZES = {8, 16, 32}
_PITCH = 32  # items between the rows of each matrix that is loaded


def find_products(device: Device, target: Target) -> tuple[CooperativeProduct, ...]:
    """At most one for each type."""
    if not (offered := _offered(device.adapter)):
        return ()
    function, data, words = _probe(offered)
    answers = iter(_run(device, function, target, data, words).reshape(-1, offered[0].lanes))
    return tuple(filter(None, [_with_layouts(how, answers) for how in offered]))


def _offered(adapter: Adapter) -> list[CooperativeProduct]:
    """The largest shape for each type."""
    if "matrices" not in adapter.features or not adapter.plane or adapter.plane > 1 << LANE_BITS:
        return []
    listed = adapter.vk.listed(
        "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR",
        "VkCooperativeMatrixPropertiesKHR",
        adapter.handle,
    )
    found = {}
    for each in sorted(listed, key=lambda each: each.MSize * each.NSize * each.KSize):
        dtype, shape = _TYPES.get((each.AType, each.CType)), (each.MSize, each.NSize, each.KSize)
        if not dtype or (dtype is bf16 and "bf16_matrices" not in adapter.features):
            continue
        how = CooperativeProduct(dtype, *shape, adapter.plane)
        alike = (each.BType, each.ResultType) == (each.AType, each.CType)
        plain = each.scope == api.VK_SCOPE_SUBGROUP_KHR and not each.saturatingAccumulation
        if alike and plain and _SIZES.issuperset(shape) and how.values(LEFT) and how.values(RIGHT):
            found[dtype] = how
    return list(found.values())


def _matrices(how: CooperativeProduct) -> list[tuple[int, NDArray]]:
    """What the kernel loads, each with its role. The last two have `r * _PITCH + c` as product."""
    rows, columns = np.indices((_PITCH, _PITCH))
    left, right = np.zeros((2, _PITCH, _PITCH), int)
    left[:, 0], left[:, 1], right[0], right[1] = rows[:, 0], 1, _PITCH, columns[0]
    loaded = [(role, each) for role in (LEFT, RIGHT) for each in (rows, columns)]
    return [(role, _encoded(x, how.dtype)) for role, x in (*loaded, (LEFT, left), (RIGHT, right))]


def _encoded(values: NDArray, dtype: DType) -> NDArray:
    """A bf16 is the upper half of an f32, which spares every client the import of ml_dtypes."""
    if dtype is bf16:
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype.dtype)


def _decoded(words: NDArray, dtype: DType) -> NDArray:
    if dtype is bf16:
        return (words.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(float)
    return words.view(dtype.dtype).astype(float)


def _probe(products: Sequence[CooperativeProduct]) -> tuple[Function, NDArray, int]:
    """The kernel in the IR that the back end takes, its input, and the words that it writes."""
    source = Buffer("matrices", "global", u32, argument=0, invariant=True)
    out = Buffer("out", "global", u32, argument=1, written=True)
    b, lanes, data, answers = Builder(), products[0].lanes, bytearray(), list[Value]()
    for how in products:
        loaded = []
        for role, matrix in _matrices(how):
            attrs = {"instruction": how, "role": role, "stride": _PITCH, "transposed": False}
            at, types = const(i32, len(data) // 4), [u32] * how.values(role)
            loaded.append(b.emit("load_matrices", [at], types, buffer=source, **attrs))
            data += matrix.tobytes()
        sums: Sequence[Value] = [const(how.result_type, 0)] * how.values(RESULT)
        for is_rebuilt in (False, True):  # the second time, from each lane's values
            operands = [
                b.op("opaque", x) if is_rebuilt else x for x in (*loaded[4], *loaded[5], *sums)
            ]
            sums = b.emit("mma", operands, [x.type for x in sums], instruction=how)
        answers += [word for words in loaded[:4] for word in words]
        answers += [b.op("bitcast", x, type=u32) for x in sums]
    lane = b.op("register", kind="unit", axis=0)
    for n, word in enumerate(answers):
        b.store(out, b.op("add", lane, n * lanes), word)
    function = Function("find_layouts", b.region, Grid((lanes, 1, 1)), [source, out])
    return function, np.frombuffer(data, np.uint8), len(answers) * lanes


def _run(device: Device, function: Function, target: Target, data: NDArray, words: int) -> NDArray:
    plan = plan_launch(function, target, Reports((), (), 0))
    binary = backend_for(target).emit(function, plan, target).binary
    pipeline = Pipeline(device, function.name, binary, 2, 0, whole_planes=True)
    with device.lock:
        buffers = [device.buffer(size) for size in (data.size, 4 * words)]
        device.write(buffers[0], 0, data)
        bound = pipeline.bind((), [(buffer, 0, buffer.size) for buffer in buffers])
        device.use(pipeline, pipeline.handle)
        commands, point = device.ordered(), api.VK_PIPELINE_BIND_POINT_COMPUTE
        device.vk.vkCmdBindDescriptorSets(commands, point, pipeline.layout, 0, 1, bound, 0, None)
        device.vk.vkCmdDispatch(commands, 1, 1, 1)
        (found,) = device.read([(buffers[1], 0, 4 * words)])
        pipeline.destroy()
        device.release(buffers)
    return found.view(np.uint32)


def _with_layouts(how: CooperativeProduct, answers: Iterator[NDArray]) -> CooperativeProduct | None:
    """Takes its share of the answers, each of which has one word from every lane."""

    def items(role: int) -> NDArray:
        """By lane and register."""
        words = np.stack([next(answers) for _ in range(how.values(role))], axis=1)
        return _decoded(words, how.result_type if role == RESULT else how.dtype)

    places = [items(role) * _PITCH + items(role) for role in (LEFT, RIGHT)] + [items(RESULT) / 2]
    layouts = [linear_layout(each, how.shape(role)) for role, each in enumerate(places)]
    return how._replace(layouts=tuple(filter(None, layouts))) if all(layouts) else None


def linear_layout(places: NDArray, shape: tuple[int, int]) -> Layout | None:
    """The layout that puts the element `r * _PITCH + c` in each lane and register, if any does."""
    weights = {bit: (_PITCH if bit[0] == ROWS else 1) << bit[1] for bit in bits_of(shape)}
    bits = {weight: bit for bit, weight in weights.items()}
    lanes, registers = (
        [line[1 << n] for n in range(len(line).bit_length() - 1)]
        for line in (places[:, 0], places[0])
    )
    if not np.array_equal(np.sort([*lanes, *registers]), sorted(bits)):
        return None

    def sums(steps: Sequence[float]) -> NDArray:
        return np.array(
            [sum(x for n, x in enumerate(steps) if at >> n & 1) for at in range(1 << len(steps))]
        )

    if not np.array_equal(places, sums(lanes)[:, None] + sums(registers)):
        return None
    return Layout(tuple(bits[int(x)] for x in registers), tuple(bits[int(x)] for x in lanes))
