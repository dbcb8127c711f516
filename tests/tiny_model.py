"""A model folder with a SentencePiece-style tokenizer and no weights, for the scripted engine."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, processors

BOS, EOS, OTHER_EOS = 1, 2, 7
CONTEXT = 512
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

_WORDS = ["ok ", "END", " NOW", " more", "the ", " game", "HALT", "DONE", " Rain", " falls", " softly", " four", "hi"]
_PIECES = [
    *["<unk>", "<s>", "</s>", "<3>", "<4>", "<5>", "<6>", "<end>", "▁"],
    *map(chr, range(0x21, 0x7F)),
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *(word.replace(" ", "▁") for word in _WORDS),
    "x" * 2**16,
]
VOCABULARY = {piece: token_id for token_id, piece in enumerate(_PIECES)}
LONG_TOKEN = len(_PIECES) - 1


def ids(*pieces):
    """Token ids for pieces written with plain spaces. An id stands for itself."""
    return [piece if isinstance(piece, int) else VOCABULARY[piece.replace(" ", "▁")] for piece in pieces]


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE(VOCABULARY, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def write_model(folder, template_in="tokenizer_config.json"):
    folder.mkdir(parents=True)
    make_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    if template_in == "tokenizer_config.json":
        tokenizer_config["chat_template"] = CHAT_TEMPLATE
    elif template_in:
        (folder / template_in).write_text(CHAT_TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, OTHER_EOS]}))
    return folder
