"""Keeps two prompts from writing into one block of OpenVINO's cache.

The cache also offers the part-filled block in which a request has ended, or stands. A prompt that continues that text
takes the block and writes on in it, with no copy. Two that continue it differently at the same time overwrite each
other's keys and values, and both come out wrong. So the second waits until the first has moved on.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence

_TELLING_TOKENS = 4  # To take another text for the same only delays a request.
_ENDS_PER_BLOCK = 4  # An end that is older has been evicted.

End = tuple[int, ...]  # A text's length, and its last tokens.
Claims = dict[End, tuple[int, ...]]  # With what the block is to hold.


def end_of(prompt_ids: Sequence[int], generated: Sequence[int] = ()) -> End:
    """The last token that was generated is not yet in the cache."""
    cached = max(0, len(generated) - 1)
    last = [
        *[-1] * _TELLING_TOKENS,
        *prompt_ids[-_TELLING_TOKENS:],
        *generated[max(0, cached - _TELLING_TOKENS) : cached],
    ]
    return len(prompt_ids) + cached, *last[-_TELLING_TOKENS:]


class PartBlocks:
    def __init__(self, total_blocks: int, block_tokens: int) -> None:
        self._most_ends = total_blocks * _ENDS_PER_BLOCK
        self._block_tokens = block_tokens
        self._ends: OrderedDict[End, None] = OrderedDict()

    def note(self, *ends: End) -> None:
        for end in ends:
            self._ends[end] = None
            self._ends.move_to_end(end)
        while len(self._ends) > self._most_ends:
            self._ends.popitem(last=False)

    def claims(self, token_ids: Sequence[int], running_ends: Iterable[End]) -> Claims:
        """The part-filled blocks that a prompt may be given."""
        padded, size = [*[-1] * (_TELLING_TOKENS - 1), *token_ids[:-1]], self._block_tokens
        continued = set(zip(itertools.count(1), *(padded[skipped:] for skipped in range(_TELLING_TOKENS))))
        found = (end for end in (self._ends.keys() & continued) | continued.intersection(running_ends) if end[0] % size)
        return {end: tuple(token_ids[(start := end[0] - end[0] % size) : start + size]) for end in found}


def clash(claims: Claims, others: Claims) -> bool:
    return any(others.get(end, content) != content for end, content in claims.items())
