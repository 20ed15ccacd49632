"""A large block that is shrunk at every read fragments the heap, and memory then keeps rising."""

import tracemalloc


async def most_allocated_by_a_get(client):
    tracemalloc.start()
    try:
        await client.get("v1/Namespace", "default")
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


async def test_a_small_reply_needs_no_large_block_on_either_path(kube_client):
    peaks = [await most_allocated_by_a_get(kube_client) for _ in range(100)]
    # The first take HTTP/2 and the last the fast path. Some of them dial, which does allocate.
    assert max(min(peaks[:5]), min(peaks[-5:])) < 100_000
