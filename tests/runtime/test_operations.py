import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import cubepy
from cubepy import Transaction, f32, i32, ops, u32, wait_value, write_value
from tests.runtime.kernels import add, add_to


@pytest.fixture
def default(client, monkeypatch):
    monkeypatch.setenv("CUBEPY_DEVICE", client.name)
    return client


def test_a_chain_of_launches_over_partitions(default):
    async def main():
        op = add.defer(ops.zeros(33).partition(2), ops.arange(33, f32), ops.ones(33))
        z, x, y = await asyncio.ensure_future(op.apply(add))
        z, x, y = await ops.zip(z, x, y).apply(add)
        assert x.client is default
        return await z.unpartition().to_host()

    assert asyncio.run(main()).tolist() == list(range(1, 34))


def test_an_operation_runs_once_and_only_when_asked(client):
    x = client.zeros(2, i32)
    op = add_to[1, 2].defer(x, amount=ops.value(5))
    assert x.numpy().tolist() == [0, 0]
    left, right = op.to_host(), op.then(lambda arguments: arguments[0].to_host())
    (first, amount), second = ops.zip(left, right).sync()
    assert op.sync() == (x, 5) == op.schedule().result()
    assert first.tolist() == second.tolist() == x.numpy().tolist() == [amount] * 2


def test_an_operation_runs_where_it_is_told(client):
    def make():
        return add_to.forall(3).defer(ops.array([1, 2, 3], i32), 1).then(lambda result: result[0])

    future = make().schedule(client.stream())
    assert isinstance(future, Future)
    for x in (make().sync(client), make().sync(client.name), future.result()):
        assert x.client is client
        assert x.numpy().tolist() == [2, 3, 4]
    assert ops.full((1, 2), 7, u32).to_host().sync(client.stream()).tolist() == [[7, 7]]


def test_a_long_chain_needs_no_deep_stack():
    op = ops.value(0)
    for _ in range(3000):
        op = op.then(lambda n: ops.value(n + 1))
    assert op.sync() == 3000


def test_each_error_reaches_its_own_awaiter(default):
    async def main():
        launches = [add_to[1, 2 + n % 2].defer(ops.zeros(2, i32), n) for n in range(12)]
        failing = ops.value(0).then(lambda n: 1 // n).to_host()
        wrong = add_to[1, 1].defer(ops.zeros(1), 1)
        return await asyncio.gather(*launches, failing, wrong, return_exceptions=True)

    *results, failing, wrong = asyncio.run(main())
    assert [type(r) is tuple for r in results] == [True, False] * 6
    assert all(isinstance(error, IndexError) for error in results[1::2])
    assert isinstance(failing, ZeroDivisionError)
    assert isinstance(wrong, cubepy.LaunchError)


def test_a_failed_operation_stays_failed(client):
    op = add_to[1, 3].defer(client.zeros(2, i32), 1)
    for attempt in (op.sync, op.sync, op.to_host().sync):
        with pytest.raises(IndexError):
            attempt()


def test_the_loop_goes_on_and_a_cancelled_operation_keeps_its_memory(client):
    flag, x, held = client.zeros(1, u32), client.zeros(64, i32), client.stream()
    add_to[1, 64](x, 0)
    held.batch_mem_op([wait_value(flag, 0, 1)])
    add_to.configure(1, 64, stream=held)(x, 1)

    async def main():
        read = asyncio.ensure_future(client.read_async(x))
        cancelled = asyncio.ensure_future(add_to[1, 64].defer(client.zeros(64, i32), 9))
        await asyncio.sleep(0.02)
        assert not read.done()
        cancelled.cancel()
        fresh = client.zeros(64, i32)
        client.stream().batch_mem_op([write_value(flag, 0, 1)])
        return *await read, fresh

    found, fresh = asyncio.run(main())
    assert found.tolist() == [1] * 64
    assert not fresh.numpy().any()


def test_independent_operations_run_side_by_side():
    meeting = threading.Barrier(3, timeout=60)
    futures = [ops.value(n).then(lambda _: meeting.wait()).schedule() for n in range(3)]
    assert sorted(future.result() for future in futures) == [0, 1, 2]


@pytest.mark.without("debug")
def test_event_loops_in_several_threads(default):
    shared = add_to[1, 8].defer(ops.zeros(8, i32), 1).to_host()

    async def main(seed):
        launches = [add_to[1, 8].defer(ops.full(8, n, i32), seed).to_host() for n in range(20)]
        results = await asyncio.gather(shared, *launches)
        return [int(array[7]) for array, _ in results]

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda seed: asyncio.run(main(seed)), range(4)))
    assert found == [[1, *range(seed, seed + 20)] for seed in range(4)]


def test_a_transaction_keeps_order_shapes_and_dtypes(client):
    arrays = [
        np.arange(6, dtype=np.float32).reshape(2, 3),
        np.array([True, False, True]),
        np.arange(-5, 2, dtype=np.int8),
        np.array(2.5, np.float64),
        np.zeros((0, 3), np.uint16),
        np.arange(50_000, dtype=np.int64),
    ]
    tensors = [client.array(array) for array in arrays]
    for view in (lambda a: a[0].T, lambda a: a[2][1::3], lambda a: a[5][::-999]):
        arrays.append(view(arrays)), tensors.append(view(tensors))
    arrays.append(np.arange(3)), tensors.append(cubepy.client("cpu").array(np.arange(3)))
    transaction = Transaction()
    for tensor in tensors:
        assert transaction.register(tensor) is transaction
    for found in (transaction.execute(), asyncio.run(transaction.execute_async())):
        for got, expected in zip(found, arrays, strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
            assert got.flags.c_contiguous and got.flags.writeable


def test_an_empty_read(client):
    assert Transaction().execute() == asyncio.run(Transaction().execute_async()) == []
    assert client.read() == asyncio.run(client.read_async()) == []


def test_a_failed_read_says_which_tensor(client):
    x, elsewhere = client.zeros(1, i32), cubepy.client("debug" if "cpu" in client.name else "cpu")
    with pytest.raises(TypeError, match="tensor 1 of the transaction is a ndarray"):
        Transaction().register(x).register(np.zeros(1))
    with pytest.raises(ValueError, match="tensor 1 of read"):
        client.read(x, elsewhere.zeros(1))
    add_to[1, 2](x, 1)
    with pytest.raises(IndexError, match="tensor 1 of the transaction"):
        Transaction().register(elsewhere.zeros(1)).register(x).execute()
    add_to[1, 2](x, 1)
    with pytest.raises(IndexError):
        asyncio.run(client.read_async(x))


def test_operations_that_wait_for_their_own_do_not_starve_them():
    def nested(n):
        return ops.value(n).schedule().result(timeout=20)

    futures = [ops.value(n).then(nested).schedule() for n in range(20)]
    assert [future.result() for future in futures] == list(range(20))


def test_then_refuses_an_async_function():
    with pytest.raises(TypeError, match="cannot run an async function"):
        ops.value(0).then(asyncio.sleep)


@pytest.mark.only("cpu")
def test_apply_keeps_keywords_and_tuples_may_nest(default):
    launcher = add.forall(2)
    first = launcher.defer(y=ops.full(2, 10), z=ops.zeros(2), x=ops.ones(2))
    both = ops.zip(first.apply(launcher), ops.ones(2).partition(1))
    assert isinstance(both.unpartition().sync()[1], cubepy.Tensor)
    (y, z, x), ones = both.to_host().sync()
    assert (y[0], z[0], x[0], ones[0]) == (10, 11, 1, 1) and isinstance(z, np.ndarray)


def test_stop_iteration_reaches_the_awaiter():
    async def main():
        await asyncio.wait_for(ops.value(iter([])).then(next), 10)

    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(main())


def test_no_operation_is_scheduled_while_a_graph_is_recorded():
    with cubepy.client("cpu").graph(), pytest.raises(cubepy.LaunchError, match="part of a graph"):
        ops.value(1).schedule()
