"""A prompt as a chain of hashes, one for each block of its tokens. Prompts that start alike have keys that do.

A collision can only make the order of rows a little worse.
"""

import zlib
from array import array
from collections.abc import Sequence

BLOCK_TOKENS = 16
_HASH_BYTES = 4


def prefix_key(token_ids: Sequence[int]) -> bytes:
    """Each hash covers all the tokens up to its block's end. The last block may be short."""
    tokens = memoryview(array("i", token_ids))
    chain = 0
    hashes = [
        chain := zlib.crc32(tokens[start : start + BLOCK_TOKENS], chain)
        for start in range(0, len(tokens), BLOCK_TOKENS)
    ]
    return array("I", hashes).tobytes()


def blocks_of(key: bytes) -> list[int]:
    return memoryview(key).cast("I").tolist()


def shared_blocks(one: bytes, other: bytes) -> int:
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size], "big") ^ int.from_bytes(other[:size], "big")
    return (size - -(-difference.bit_length() // 8)) // _HASH_BYTES
