"""Foresees how full a paged KV cache will get, so that no request is begun which would later be thrown out again."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from triton_shard.text import prefixes

_LEARNING_RATE = 0.05
_LEAST_SHARE = 0.02
_RESERVE = 0.03  # For requests that start a step late. One that is thrown out computes its whole prompt again.


@dataclass(slots=True)
class Tenant:
    """A request's hold on the cache."""

    blocks: list[int]  # The hashes of its prompt's whole blocks, which others may share.
    prompt_tokens: int
    max_tokens: int
    generated: int = 0


class KvForecast:
    def __init__(self, total_blocks: int, block_tokens: int) -> None:
        self._usable_blocks = total_blocks * (1 - _RESERVE)
        self._block_tokens = block_tokens
        self._tenants: dict[int, Tenant] = {}
        self._users: Counter[int] = Counter()
        self._output_share = 1.0  # Of `max_tokens`, that requests have lately used.

    def tenant(self, prompt_ids: Sequence[int], max_tokens: int) -> Tenant:
        step = self._block_tokens // prefixes.BLOCK_TOKENS
        whole = prompt_ids[: len(prompt_ids) - len(prompt_ids) % self._block_tokens]
        return Tenant(prefixes.blocks_of(prefixes.prefix_key(whole))[step - 1 :: step], len(prompt_ids), max_tokens)

    def unshared_blocks(self, tenant: Tenant) -> list[int]:
        return [block for block in tenant.blocks if block not in self._users]

    def has_room_for(self, newcomer: Tenant) -> bool:
        """The cache is fullest just as some request ends, so only those moments are looked at."""
        tenants = [*self._tenants.values(), newcomer]
        if len(tenants) == 1:
            return True
        size = self._block_tokens
        shared = len(self._users) + len(self.unshared_blocks(newcomer))
        tails = np.array([each.prompt_tokens % size + each.generated for each in tenants])
        most = np.array([each.max_tokens for each in tenants])
        made = np.array([each.generated for each in tenants])
        # One that has outlasted the usual length is taken to go on for half as long again.
        left = np.minimum(most, np.maximum(most * self._output_share, 1.5 * made)) - made
        left = np.ceil(left).astype(int)
        if shared + ((tails + left) // size + 1).sum() <= self._usable_blocks:
            return True
        own = np.array([self._own_blocks(each, newcomer) for each in tenants])
        moments = np.unique(left)[:, None]
        peaks = ((own + (tails + moments) // size + 1) * (left >= moments)).sum(axis=1)
        return bool(shared - own.sum() + peaks.max() <= self._usable_blocks)

    def admit(self, request_id: int, tenant: Tenant) -> None:
        self._tenants[request_id] = tenant
        self._users.update(tenant.blocks)

    def release(self, request_id: int, *, has_ended: bool) -> None:
        tenant = self._tenants.pop(request_id)
        for block in tenant.blocks:
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
        if has_ended:
            used = max(_LEAST_SHARE, tenant.generated / tenant.max_tokens)
            self._output_share += (used - self._output_share) * _LEARNING_RATE

    def _own_blocks(self, tenant: Tenant, newcomer: Tenant) -> int:
        """Those that its end frees. Shared ones come first in a prompt."""
        alone = tenant is not newcomer
        return len(tenant.blocks) - bisect_left(tenant.blocks, True, key=lambda block: self._users[block] <= alone)
