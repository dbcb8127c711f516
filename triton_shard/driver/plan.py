"""The `plan` command: what a job holds, from its tokenizer alone."""

import hashlib
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from triton_shard.driver.fleet import find_tokenizer
from triton_shard.driver.job_inputs import find_shards
from triton_shard.driver.look_ahead import MOST_ROWS
from triton_shard.driver.prompts import read_options
from triton_shard.driver.requests import RequestMaker
from triton_shard.driver.window import FIRST_QUEUE_ROWS
from triton_shard.errors import RowError, ShardError
from triton_shard.messages import Request
from triton_shard.settings import Settings
from triton_shard.shards.discovery import Shard
from triton_shard.shards.row import Row
from triton_shard.text.prefixes import BLOCK_TOKENS, blocks_of, prefix_key

_READ_BYTES = 128 * 2**20
_TOKENIZED_BYTES = 16 * 2**20
_MOST_SHARDS = 256
_POOL_PER_SAMPLED_ROW = 10
_SHOWN_PROMPTS = 3
_SHOWN_PROBLEMS = 10
_RECORD_BYTES = 170  # A result's own fields.
_BYTES_PER_TOKEN = 4
_BYTES_PER_LOGPROB = 60


@dataclass
class Plan:
    """Counts are of the rows that were checked. `scale` takes them to the whole input."""

    mode: str
    shards: int
    input_bytes: int
    context: int | None
    fraction_read: float = 1
    rows: int = 0  # An estimate, unless all was read.
    checked: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    short_of_room: int = 0
    truncated: int = 0
    repeated: int = 0
    samples: int = 0
    input_tokens: int = 0
    reused_tokens: int = 0
    longest_prompt: int = 0
    most_output_tokens: int = 0
    most_result_bytes: int = 0
    unreadable_shards: int = 0
    problems: list[str] = field(default_factory=list)
    first_prompts: list[str] = field(default_factory=list)
    random_rows: list[str] = field(default_factory=list)  # As JSON.

    @property
    def scale(self) -> float:
        return self.rows / max(1, self.checked)


class _Prefixes:
    """The blocks of the prompts that a worker would have in its look-ahead together."""

    def __init__(self) -> None:
        self._blocks: set[int] = set()
        self._prompts = 0
        self._shard: Shard | None = None

    def add(self, token_ids: list[int], shard: Shard) -> int:
        """How many of the tokens an earlier prompt starts with too."""
        # Small shards are read on into the next, and one as large as the engine's queue is finished first.
        if self._prompts >= (MOST_ROWS if shard is self._shard else FIRST_QUEUE_ROWS):
            self._blocks, self._prompts = set(), 0
        self._shard, self._prompts = shard, self._prompts + 1
        blocks = blocks_of(prefix_key(token_ids))
        known = sum(1 for _ in itertools.takewhile(self._blocks.__contains__, blocks))
        self._blocks.update(blocks[known:])
        return min(known * BLOCK_TOKENS, len(token_ids) - 1)


def make_plan(inputs: Sequence[str], settings: Settings, *, sample: int = 0, scan_all: bool = False) -> Plan:
    shards = find_shards(inputs)
    maker = RequestMaker(settings, find_tokenizer(settings))
    plan = Plan(
        maker.prompts.describe(), len(shards), sum(shard.size for shard in shards), maker.tokenizer.max_model_len
    )
    chance = random.Random(settings.sampling.seed or 0)
    share_checked = 1 if scan_all else _TOKENIZED_BYTES / max(1, min(plan.input_bytes, _READ_BYTES))
    seen: set[bytes] = set()
    prefixes = _Prefixes()
    pool, pool_size = list[Row](), sample * _POOL_PER_SAMPLED_ROW
    for number, (shard, row) in enumerate(_rows(plan, shards, settings, chance, scan_all=scan_all)):
        if len(plan.first_prompts) < _SHOWN_PROMPTS or chance.random() < share_checked:
            for request in _check(plan, maker, shard, row, seen):
                plan.reused_tokens += prefixes.add(request.prompt.ids, shard)
        if number < pool_size:
            pool.append(row)
        elif pool_size and (place := chance.randrange(number + 1)) < pool_size:
            pool[place] = row
    plan.random_rows = [row.json for row in _stratified(pool, sample, maker, chance)]
    return plan


def _stratified(pool: list[Row], count: int, maker: RequestMaker, chance: random.Random) -> list[Row]:
    """One from each band of size, so that a small sample is not all long rows or all short ones by luck."""

    def size(row: Row) -> tuple[int, int]:
        try:
            requests = [] if row.error else maker.make(row.fields, lambda _: None)
        except RowError:
            requests = []
        return sum(each.sampling.max_tokens for each in requests), sum(len(each.prompt.ids) for each in requests)

    chance.shuffle(pool)
    ranked, count = sorted(pool, key=size), min(count, len(pool))
    edges = [len(ranked) * band // max(1, count) for band in range(count + 1)]
    chosen = [chance.choice(ranked[start:end]) for start, end in itertools.pairwise(edges)]
    chance.shuffle(chosen)
    return chosen


def _rows(
    plan: Plan, shards: list[Shard], settings: Settings, chance: random.Random, *, scan_all: bool
) -> Iterator[tuple[Shard, Row]]:
    """Of an input that is too large, the same share from the start of each of some shards."""
    if not scan_all and plan.input_bytes > _READ_BYTES and len(shards) > _MOST_SHARDS:
        shards = [shards[position] for position in [0, *sorted(chance.sample(range(1, len(shards)), _MOST_SHARDS))]]
    share = 1 if scan_all else min(1, _READ_BYTES / max(1, sum(shard.size for shard in shards)))
    options = read_options(settings)
    covered = rows = bytes_read = 0.0
    for shard in shards:
        count = size = 0
        try:
            for row in shard.rows(options):
                count, size = count + 1, size + row.size
                yield shard, row
                if share < 1 and size >= shard.size * share:
                    break
            else:
                size = shard.size
        except (ShardError, OSError) as error:
            plan.unreadable_shards += 1
            plan.problems += [str(error)] * (len(plan.problems) < _SHOWN_PROBLEMS)
            size = shard.size
        covered, bytes_read = covered + shard.size, bytes_read + size
        rows += count * shard.size / size if size else count
    plan.rows = round(rows * plan.input_bytes / covered) if covered else 0
    plan.fraction_read = bytes_read / plan.input_bytes if plan.input_bytes else 1


def _check(plan: Plan, maker: RequestMaker, shard: Shard, row: Row, seen: set[bytes]) -> list[Request]:
    plan.checked += 1
    record_bytes = _RECORD_BYTES + 2 * len(shard.name) + len(maker.kept_input(row).encode())
    try:
        if row.error:
            raise row.error
        requests = maker.make(row.fields, lambda _: None)
    except RowError as error:
        plan.errors[error.code.value] += 1
        plan.most_result_bytes += record_bytes + len(str(error))
        plan.problems += [f"{shard.locate(row)}: {error}"] * (len(plan.problems) < _SHOWN_PROBLEMS)
        return []
    first = requests[0]
    if len(plan.first_prompts) < _SHOWN_PROMPTS:
        plan.first_prompts.append(first.prompt.text or maker.tokenizer.spell_out(first.prompt.ids))
    plan.truncated += first.prompt.truncated
    plan.short_of_room += (
        len(first.prompt.ids) + first.sampling.max_tokens == plan.context and not first.prompt.truncated
    )
    if first.sampling.temperature == 0:
        same = [(each.prompt.ids, msgspec.structs.replace(each.sampling, seed=None)) for each in requests]
        key = hashlib.blake2b(ascii(same).encode(), digest_size=12).digest()
        plan.repeated += key in seen
        seen.add(key)
    for request in requests:
        plan.samples += 1
        plan.input_tokens += len(request.prompt.ids)
        plan.longest_prompt = max(plan.longest_prompt, len(request.prompt.ids))
        plan.most_output_tokens += request.sampling.max_tokens
        per_token = _BYTES_PER_TOKEN + _BYTES_PER_LOGPROB * request.sampling.logprobs
        plan.most_result_bytes += record_bytes + request.sampling.max_tokens * per_token
    return requests
