"""An engine's prefix cache, as far as it can be told from what the engine has been sent."""

from collections import OrderedDict

from triton_shard.driver.sample import Sample


class CacheView:
    """A prompt is the list of its blocks' hashes. Blocks that no sample uses stay until their room is needed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._users: dict[int, int] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()
        self._leaders: dict[int, Sample] = {}  # Of the blocks that are yet to be computed.

    @property
    def blocks_in_use(self) -> int:
        return len(self._users)

    def look_up(self, blocks: list[int]) -> tuple[int, int]:
        """How many of the first blocks are computed, and how many are that or on their way."""
        absent = (at for at, block in enumerate(blocks) if block not in self._users and block not in self._unused)
        computed = known = next(absent, len(blocks))
        while computed and blocks[computed - 1] in self._leaders:
            computed -= 1
        return computed, known

    def leader_of(self, block: int) -> Sample:
        return self._leaders[block]

    def add(self, sample: Sample, blocks: list[int], known: int) -> None:
        for block in blocks:
            self._users[block] = self._users.get(block, 0) + 1
            self._unused.pop(block, None)
        self._leaders.update(dict.fromkeys(blocks[known:], sample))

    def note_computed(self, sample: Sample, blocks: list[int]) -> None:
        for block in blocks:
            if self._leaders.get(block) is sample:
                del self._leaders[block]

    def release(self, blocks: list[int]) -> None:
        users, unused = self._users, self._unused
        for block in reversed(blocks):  # A prompt's end is evicted before its start.
            users[block] -= 1
            if not users[block]:
                del users[block]
                unused[block] = None
        for _ in range(min(len(unused), len(unused) + len(users) - self._size)):
            unused.popitem(last=False)
