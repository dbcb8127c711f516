"""Admission to a paged cache, against a cache that is simulated block by block."""

from hypothesis import given
from hypothesis import strategies as st

from triton_shard.engines.kv_forecast import KvForecast

BLOCK = 32
requests = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 4), st.integers(1, 70), st.integers(1, 90)), max_size=25
)


def blocks_in_use(running):
    shared, own = set(), 0
    for prompt, tenant in running.values():
        whole = len(prompt) // BLOCK
        shared |= {tuple(prompt[: (block + 1) * BLOCK]) for block in range(whole)}
        own += -(-(len(prompt) + tenant.generated) // BLOCK) - whole
    return len(shared) + own


@given(requests, st.integers(10, 40))
def test_requests_that_run_to_their_limit_never_overfill_the_cache(shapes, size):
    forecast, running = KvForecast(size, BLOCK), {}
    waiting = [
        (number, [prefix] * blocks * BLOCK + [10 + number] * tail, output)
        for number, (prefix, blocks, tail, output) in enumerate(shapes)
    ]
    while waiting or running:
        while waiting and forecast.has_room_for(tenant := forecast.tenant(*waiting[0][1:])):
            number, prompt, _ = waiting.pop(0)
            forecast.admit(number, tenant)
            running[number] = prompt, tenant
        for _, tenant in running.values():
            tenant.generated += 1
        assert running and blocks_in_use(running) <= size
        for number in [number for number, (_, tenant) in running.items() if tenant.generated == tenant.max_tokens]:
            forecast.release(number, has_ended=True)
            del running[number]


def admitted(forecast, prompts, max_tokens):
    count = 0
    while count < len(prompts) and forecast.has_room_for(tenant := forecast.tenant(prompts[count], max_tokens)):
        forecast.admit(count, tenant)
        count += 1
    return count


def test_a_shared_prefix_counts_once():
    assert admitted(KvForecast(100, BLOCK), [[1] * 50 * BLOCK + [number] for number in range(100)], 16) == 47


def test_outputs_that_are_usually_short_stop_holding_room_for_their_limit():
    forecast, prompts = KvForecast(100, BLOCK), [[number] for number in range(100)]
    for _ in range(100):
        forecast.admit(0, tenant := forecast.tenant([0], 1000))
        tenant.generated = 20
        forecast.release(0, has_ended=True)
    assert admitted(KvForecast(100, BLOCK), prompts, 1000) == 3
    assert admitted(forecast, prompts, 1000) > 40
