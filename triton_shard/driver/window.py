"""What one replica has been given, and when it gets more.

Concurrency is the engine's to decide: the window only keeps a short queue waiting there. Engines start requests in the
order that they came, so news of any one's start is news of all before it.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from triton_shard.client.streams import StartNews
from triton_shard.driver.cache_view import CacheView
from triton_shard.driver.sample import Sample
from triton_shard.text.prefixes import BLOCK_TOKENS, blocks_of, shared_blocks

MOST_IN_FLIGHT = 2048
FIRST_QUEUE_ROWS = 64
_LEAST_QUEUE_ROWS = 16
_MOST_QUEUE_ROWS = 1024
_UNKNOWN_KV_TOKENS = 2**18
_QUEUE_SHARE_OF_KV = 1 / 4
_LEAST_QUEUE_TOKENS = 2048
_SIGNALS_PER_QUEUE = 4
_WORTH_WAITING_TOKENS = BLOCK_TOKENS
_PATIENCE_SECONDS = 0.5
_PATIENCE_SECONDS_PER_TOKEN = 0.01
_LEARNING_RATE = 0.05


@dataclass(slots=True)
class _Flight:
    blocks: list[int]
    fresh_tokens: int
    followers: list[Sample] = field(default_factory=list)


class Window:
    """`holds_followers` is prefix order."""

    def __init__(
        self,
        kv_tokens: int | None,
        concurrency: int | None,
        *,
        holds_followers: bool,
        start_news: StartNews = "free",
        joins_twins: bool = False,
    ) -> None:
        self._joins_twins = joins_twins
        self.in_flight: dict[Sample, _Flight] = {}
        self.prompt_tokens = self.reused_tokens = 0
        self.is_hungry = False  # It has room, and found no sample for it.
        self._kv_tokens = kv_tokens or _UNKNOWN_KV_TOKENS
        self._most_in_flight = concurrency or MOST_IN_FLIGHT
        self._holds_followers = holds_followers
        self._hears_of_starts = start_news != "never"
        self._is_fixed = bool(concurrency)
        # Where news has a cost, a long queue needs less of it.
        self._may_shrink = start_news == "free" and not concurrency
        self._queue_rows = self._first_queue_rows = concurrency or FIRST_QUEUE_ROWS * (1 if start_news == "free" else 4)
        self._queue_tokens = max(_LEAST_QUEUE_TOKENS, self._kv_tokens * _QUEUE_SHARE_OF_KV)
        if (concurrency and not holds_followers) or start_news == "never":
            self._queue_tokens = float("inf")
        self._ready: deque[Sample] = deque()
        self._released: deque[Sample] = deque()  # Followers whose leader has started.
        self._held = 0
        self._queued: OrderedDict[Sample, _Flight] = OrderedDict()  # Sent, and not known to have started.
        self._queued_tokens = 0
        self._was_queue_full = False
        self._started_in_a_row = 0  # With more in the queue behind them.
        self._since_signal = 0.0
        self._first_queued: tuple[Sample, float] | None = None  # And since when.
        self._cache = CacheView(self._kv_tokens // BLOCK_TOKENS)
        self._most_output = 0  # Of all that are in flight or held.
        self._output_share = 1.0  # Of `max_tokens`, that samples have lately used.

    def __bool__(self) -> bool:
        return bool(self.in_flight or self._ready or self._released)

    def unsent(self) -> list[Sample]:
        return [*self._released, *(each for flight in self._queued.values() for each in flight.followers), *self._ready]

    def fill(self, take: Callable[[], Sequence[Sample]]) -> list[tuple[Sample, bool]]:
        """The samples to send now, each with whether its start must be signalled."""
        sending: list[Sample] = []
        self.is_hungry = False
        while len(self.in_flight) < self._most_in_flight:
            if not self._released:
                if self._held >= max(self._queue_rows, self._first_queue_rows):
                    break
                while len(self._ready) < 2 and (samples := take()):  # The second shows whether the first leads.
                    self._ready.extend(samples)
            if not (source := self._released or self._ready):
                self.is_hungry = not self._is_queue_full()
                break
            sample = source[0]
            blocks = blocks_of(sample.key)
            computed, known = self._cache.look_up(blocks)
            on_their_way = min(known * BLOCK_TOKENS, len(sample.request.prompt.ids)) - computed * BLOCK_TOKENS
            follows = self._holds_followers and on_their_way >= _WORTH_WAITING_TOKENS
            leader = self._cache.leader_of(blocks[known - 1]) if follows else None
            if leader and self._joins_twins and leader.request.prompt is sample.request.prompt:
                sending.append(source.popleft())
                self._note_sent(sample, blocks, known, known)
            elif leader:
                self._queued[leader].followers.append(source.popleft())
                self._held += 1
                self._most_output += sample.request.sampling.max_tokens
            elif self._is_queue_full():
                self._was_queue_full = len(self._queued) >= self._queue_rows
                break
            elif source is self._ready and self._would_evict(sample, known, len(blocks) - known):
                break
            else:
                sending.append(source.popleft())
                self._note_sent(sample, blocks, computed, known)
        return [(sample, self._needs_signal(self.in_flight[sample])) for sample in sending]

    def force(self, sample: Sample) -> None:
        """For one that is sent whatever the window holds."""
        self._note_sent(sample, [], 0, 0)

    def started(self, sample: Sample) -> None:
        released: list[Sample] = []
        while sample in self._queued:
            earlier, flight = self._queued.popitem(last=False)
            self._queued_tokens -= flight.fresh_tokens
            self._started_in_a_row += 1
            self._cache.note_computed(earlier, flight.blocks)
            released += flight.followers
        self._held -= len(released)
        self._most_output -= sum(each.request.sampling.max_tokens for each in released)
        self._released.extend(released)
        self._tune()

    def ended(self, sample: Sample, output_tokens: int | None) -> None:
        """With no `output_tokens` it has failed, which it may do out of turn."""
        if output_tokens is None and sample in self._queued:
            self._queued.move_to_end(sample, last=False)
        self.started(sample)
        max_tokens = sample.request.sampling.max_tokens
        self._most_output -= max_tokens
        if output_tokens is not None:
            self._output_share += (output_tokens / max_tokens - self._output_share) * _LEARNING_RATE
        self._cache.release(self.in_flight.pop(sample).blocks)

    def lose_patience(self, now: float) -> None:
        """Takes the first in the queue to have started, if for too long nothing else has kept the engine busy."""
        is_busy = self._hears_of_starts and len(self.in_flight) > len(self._queued)
        if is_busy or (first := next(iter(self._queued), None)) is None:
            self._first_queued = None
        elif not self._first_queued or self._first_queued[0] is not first:
            self._first_queued = first, now
        elif (
            now - self._first_queued[1]
            > _PATIENCE_SECONDS + _PATIENCE_SECONDS_PER_TOKEN * self._queued[first].fresh_tokens
        ):
            self.started(first)

    def _tune(self) -> None:
        """Too short a queue leaves the engine waiting. Too long a one holds rows that another replica could run."""
        if not self._queued:
            if self._was_queue_full:  # The engine took all that it was offered.
                self._queue_rows = max(self._queue_rows, min(2 * self._queue_rows, _MOST_QUEUE_ROWS))
            self._was_queue_full, self._started_in_a_row = False, 0
        elif self._may_shrink and self._started_in_a_row > 2 * self._queue_rows:
            self._queue_rows, self._started_in_a_row = max(_LEAST_QUEUE_ROWS, self._queue_rows * 2 // 3), 0

    def _is_queue_full(self) -> bool:
        return len(self._queued) >= self._queue_rows or self._queued_tokens >= self._queue_tokens

    def _would_evict(self, sample: Sample, known: int, fresh_blocks: int) -> bool:
        """A prefix that is computed while the cache is full may be gone again before its followers get their turn."""
        if not (self._holds_followers and self._queued):
            return False
        leads = len(self._ready) > 1 and shared_blocks(sample.key, self._ready[1].key) > known
        # At any moment, the average sample has made half of its output.
        outputs = (self._most_output + sample.request.sampling.max_tokens) * self._output_share / 2
        prompts = (self._cache.blocks_in_use + fresh_blocks + self._held) * BLOCK_TOKENS
        return bool(leads or self._held) and prompts + outputs > self._kv_tokens

    def _note_sent(self, sample: Sample, blocks: list[int], computed: int, known: int) -> None:
        length = len(sample.request.prompt.ids)
        reused = min(computed * BLOCK_TOKENS, length - 1)  # The last token is always computed.
        self.prompt_tokens += length
        self.reused_tokens += reused
        self.in_flight[sample] = self._queued[sample] = _Flight(blocks, length - reused)
        self._queued_tokens += length - reused
        self._most_output += sample.request.sampling.max_tokens
        self._cache.add(sample, blocks, known)

    def _needs_signal(self, flight: _Flight) -> bool:
        self._since_signal += max(
            0 if self._is_fixed else 1 / self._queue_rows, flight.fresh_tokens / self._queue_tokens
        )
        if is_due := bool(flight.followers) or self._since_signal >= 1 / _SIGNALS_PER_QUEUE:
            self._since_signal = 0
        return is_due
