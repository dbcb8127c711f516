"""The incremental detokenizer.

Each token stands for a fixed run of bytes, looked up once, and an incremental UTF-8 decoder joins the runs. A token
then costs a dictionary lookup, and a character that spans tokens comes out whole.
"""

import codecs
import re
from collections.abc import Sequence

import tokenizers

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable Latin-1 byte as itself, and the other bytes, in order, from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + position): byte for position, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenBytes(dict[int, bytes]):
    """The bytes that each token adds in the middle of a text, found on first use. Special tokens add none."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        # Decoders trim the ends of a text, so a token is decoded between two plain ones.
        plain = tokenizer.token_to_id("a")
        self._frame = [] if plain is None else [plain]
        self._before = len(tokenizer.decode(self._frame))
        self._after = len(tokenizer.decode(self._frame * 2)) - self._before

    def __missing__(self, token_id: int) -> bytes:
        framed: str = self._tokenizer.decode([*self._frame, token_id, *self._frame])
        text = framed[self._before : len(framed) - self._after]
        self[token_id] = self._fragment(token_id) if "\ufffd" in text else text.encode()
        return self[token_id]

    def opening(self, token_id: int) -> bytes:
        """The token's bytes at the very start of a text, where SentencePiece drops the word's space."""
        alone: str = self._tokenizer.decode([token_id])
        return self[token_id] if alone.startswith(" ") else self[token_id].removeprefix(b" ")

    def _fragment(self, token_id: int) -> bytes:
        """The bytes of a token that holds only part of a character."""
        piece: str = self._tokenizer.id_to_token(token_id)
        if match := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(match[1])
        if all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        return piece.replace("\u2581", " ").encode()  # The vocabulary holds U+FFFD itself.


class Detokenizer:
    """Decodes the tokens that follow a prompt. A character left unfinished by the last token is never returned."""

    def __init__(self, token_bytes: TokenBytes, prompt_ids: Sequence[int] = ()) -> None:
        self._token_bytes = token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = not any(token_bytes[token_id] for token_id in prompt_ids)

    def feed(self, *token_ids: int) -> str:
        runs = list(map(self._token_bytes.__getitem__, token_ids))
        if self._at_start and any(runs):
            self._at_start = False
            first = next(position for position, run in enumerate(runs) if run)
            runs[first] = self._token_bytes.opening(token_ids[first])
        return self._utf8.decode(b"".join(runs))
