"""Clusters with a cooperative launch, and CUDA's other launch attributes. Exits with 1 if wrong."""

import sys

import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, CUBE_POS_CLUSTER, UNIT_POS, Array, cube, i32

COUNT, DIM = 32, 256
MEMORY_SYNC_DOMAIN = 10  # an attribute that `configure` has no name for


@cube(launch=True)
def swap_then_reverse(between: Array[i32], out: Array[i32]):
    """The cubes of a cluster swap their values, and then the whole grid is reversed."""
    mine = cubepy.shared(i32, DIM)
    mine[UNIT_POS] = ABSOLUTE_POS
    cubepy.sync_cluster()
    between[ABSOLUTE_POS] = cubepy.cluster_shared(mine, 1 - CUBE_POS_CLUSTER)[UNIT_POS]
    cubepy.sync_grid()
    out[ABSOLUTE_POS] = between[len(out) - 1 - ABSOLUTE_POS]


@cube(launch=True)
def increment(x: Array[i32]):
    cubepy.wait_for_previous_kernel()
    x[ABSOLUTE_POS] += 1


def show(what: str, found: object, right: bool) -> bool:
    print(f"[probe] {what}: {found}{'' if right else '  WRONG'}")
    return right


def both_barriers(client: cubepy.Client) -> bool:
    between, out = client.zeros(COUNT * DIM, i32), client.zeros(COUNT * DIM, i32)
    swap_then_reverse.configure(COUNT, DIM, cluster_dim=2, cooperative=True)(between, out)
    right = np.array_equal(out.numpy(), (np.arange(COUNT * DIM) ^ DIM)[::-1])
    results = [show(f"{COUNT} cubes of {DIM}, clusters of 2, cooperative", "as NumPy", right)]
    for count in (33, 100_000):
        try:
            swap_then_reverse.configure(count, DIM, cluster_dim=2, cooperative=True)(between, out)
            results.append(show(f"count {count}", "accepted", False))
        except cubepy.LaunchError as error:
            results.append(show(f"count {count}", error, True))
    return all(results)


def attributes_reach_the_driver(client: cubepy.Client) -> bool:
    from cuda.bindings import driver

    x = client.zeros(DIM, i32)
    hinted = increment.configure(
        1,
        DIM,
        priority=-2,
        shared_carveout=25,
        programmatic_serialization=True,
        raw_attributes={MEMORY_SYNC_DOMAIN: 1},
    )
    with client.graph() as graph:
        increment[1, DIM](x)
        hinted(x)
    graph.replay()

    # In a graph, the driver turns serialization into the type of the edge that leads to the node.
    _, _, (node,), (edge,), _ = driver.cuGraphGetEdges(graph.handle, 1)

    def attribute(number: int):
        return driver.cuGraphKernelNodeGetAttribute(node, driver.CUkernelNodeAttrID(number))[1]

    programmatic = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    pairs = {
        "priority": (attribute(8).priority, -2),
        "carveout": (attribute(14).sharedMemCarveout, 25),
        "serialization": (int(edge.type), int(programmatic)),
        "raw memory domain": (int(attribute(MEMORY_SYNC_DOMAIN).memSyncDomain), 1),
        "x after the replay": (int(x.numpy().min()), 2),
    }
    return all([show(what, found, found == wanted) for what, (found, wanted) in pairs.items()])


def main() -> int:
    client = cubepy.client()
    print(f"[probe] on {client.name} ({client.properties.name})")
    try:
        return 0 if all([both_barriers(client), attributes_reach_the_driver(client)]) else 1
    except cubepy.FeatureNotSupported as error:
        print(f"[probe] skipped: {error}")
        return int("clusters" in client.properties.features)


if __name__ == "__main__":
    sys.exit(main())
