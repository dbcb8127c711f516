"""Documents as token ids, for training."""

import hashlib
from array import array
from pathlib import Path

from triton_shard.errors import UsageError
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import load_definition

_USUAL_EOS = ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>")  # For a tokenizer file with no settings beside it.
_TYPE_CODES = {"uint16": "H", "uint32": "I"}


class DocumentEncoder:
    def __init__(self, path: Path, separator: str | None, token_type: str) -> None:
        spec = read_tokenizer_spec(path)
        self.digest = hashlib.sha256(spec.definition.encode()).hexdigest()
        self._tokenizer = load_definition(spec.definition)
        self._tokenizer.encode_special_tokens = True  # A document that spells out the separator does not end there.
        vocabulary: dict[str, int] = self._tokenizer.get_vocab(with_added_tokens=True)
        size = max(vocabulary.values()) + 1
        if token_type == "uint16" and size > 2**16:
            raise UsageError(f"--token-type uint16 cannot hold this tokenizer's ids, which go up to {size - 1:,}")
        self.token_type = ("uint16" if size <= 2**16 else "uint32") if token_type == "auto" else token_type

        if separator is None:
            names = ("<sep>", spec.special_tokens.get("eos_token", ""))
            known = [vocabulary[name] for name in names if name in vocabulary] + sorted(spec.eos_ids)
            known += [vocabulary[name] for name in _USUAL_EOS if name in vocabulary]
            found = next(iter(known), None)
        else:
            found = int(separator) if separator.isdecimal() else vocabulary.get(separator)
        if found is None or found >= size:
            raise UsageError(f"the tokenizer has no {separator or '<sep> or EOS'}: give --separator a token or its id")
        self.separator = found

    def encode(self, documents: list[str]) -> tuple["array[int]", list[int]]:
        """All their ids, and how many each has. An empty one has none, not even a separator."""
        ids, lengths = array(_TYPE_CODES[self.token_type]), []
        for encoding in self._tokenizer.encode_batch_fast(documents, add_special_tokens=False):
            if own := encoding.ids:
                own.append(self.separator)
                ids.fromlist(own)
            lengths.append(len(own))
        return ids, lengths
