"""A recorded graph as one of CUDA's, whose loops and branches run on the device."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

from cubepy.runtime.cuda.overlap import KernelChain
from cubepy.runtime.graphs import Branch, Node

if TYPE_CHECKING:
    from cubepy.runtime.cuda.client import CudaClient

_DOING = "build a graph"
_USE_NODE_PRIORITY = 8


class NativeReplay:
    """The nodes are started on a stream that the driver captures, one straight stretch at a time.

    A small kernel copies a condition's cell into the driver's own handle before each conditional
    node and at the end of each loop's body, so that one condition can serve several nodes.
    """

    def __init__(self, client: CudaClient, nodes: list[Node]) -> None:
        self.client, self.context = client, client._context
        call, cu = self.context.call, self.context.cu
        self._stream = client.stream()  # its queue's buffers are the graph's own
        self._queue = queue = self._stream._queue
        graph = call(_DOING, cu.cuGraphCreate, 0)
        self.handle: int | None = int(graph)
        garbage = (cu.cuGraphDestroy, graph)
        weakref.finalize(self, client._dropped_graphs.append, garbage).atexit = False
        if any(isinstance(node, Branch) for node in nodes):
            client._helper("condition")
        else:
            queue.handle.chain = KernelChain()
        # Freeing memory waits for the whole device, which no thread may do during a capture.
        with queue.lock, client._pool.freeing_nothing():
            queue.run(lambda: self._build(graph, nodes))
        self._ready = ready = call(_DOING, cu.cuGraphInstantiate, graph, _USE_NODE_PRIORITY)
        garbage = (cu.cuGraphExecDestroy, ready)
        weakref.finalize(self, client._dropped_graphs.append, garbage).atexit = False

    def __call__(self) -> None:
        queue = self.client._current.get()
        launch = self.context.cu.cuGraphLaunch
        queue.upstream.add(self._queue)  # its kernels report their faults there
        self.context.call("replay a graph", launch, self._ready, queue.handle.address)

    def _build(self, graph: Any, nodes: list[Node]) -> None:
        call, cu = self.context.call, self.context.cu
        after: list[Any] = []
        stretch: list[Any] = []
        for node in nodes:
            if not isinstance(node, Branch):
                stretch.append(node)
                continue
            handle = call(
                _DOING, cu.cuGraphConditionalHandleCreate, graph, self.context.handle, 0, 0
            )
            decide = functools.partial(self._decide, int(handle), node)
            after, stretch = self._capture(graph, after, [*stretch, decide]), []
            kinds = cu.CUgraphConditionalNodeType
            params = cu.CUgraphNodeParams()
            params.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
            conditional = params.conditional
            conditional.handle, conditional.size, conditional.ctx = handle, 1, self.context.handle
            conditional.type = (
                kinds.CU_GRAPH_COND_TYPE_WHILE if node.loops else kinds.CU_GRAPH_COND_TYPE_IF
            )
            add = getattr(cu, "cuGraphAddNode_v2", cu.cuGraphAddNode)  # its name in CUDA 12
            after = [call(_DOING, add, graph, after, self._edges(after), len(after), params)]
            self._build(params.conditional.phGraph_out[0], node.body + [decide] * node.loops)
        if stretch:
            self._capture(graph, after, stretch)

    def _edges(self, after: list[Any]) -> list[Any] | None:
        """Default edges from those nodes. The bindings for CUDA 12.8 do not take None for them."""
        return [self.context.cu.CUgraphEdgeData() for _ in after] or None

    def _decide(self, handle: int, branch: Branch) -> None:
        queue = self._queue
        values = (handle, branch.cell._address, queue.buffers["status"]._address)
        self.client._run_helper("condition", queue.handle.address, 1, 1, *values)

    def _capture(self, graph: Any, after: list[Any], work: list[Any]) -> list[Any]:
        """Adds the work to the graph, and gives the nodes with which it ends."""
        call, cu, stream = self.context.call, self.context.cu, self._queue.handle.address
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        begin = (stream, graph, after or None, self._edges(after), len(after), relaxed)
        call(_DOING, cu.cuStreamBeginCaptureToGraph, *begin)
        try:
            for start in work:
                if chain := self._queue.handle.chain:
                    chain.next_node()
                start()
            last = call(_DOING, cu.cuStreamGetCaptureInfo, stream)[3]
            ends = [cu.CUgraphNode(int(node)) for node in last]
        except BaseException:
            self.context.attempt(cu.cuStreamEndCapture, stream)
            raise
        call(_DOING, cu.cuStreamEndCapture, stream)
        return ends
