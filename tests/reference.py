"""What a checkpoint gives in plain transformers, in float32."""

from functools import cache

from triton_shard.settings import DEFAULT_MODEL
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import resolve_model

PASSAGE = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick and wrote the weather in a book. " * 3
)


def default_folder():
    return resolve_model(DEFAULT_MODEL, WeightsCache()).folder


def measured(result):
    return result["text"], result["input_tokens"], result["output_tokens"]


@cache
def _load(folder):
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32"
    )


@cache
def greedy(prompt, max_tokens, folder=None, *, chat=False, **options):
    """As `measured` has it."""
    tokenizer, model = _load(folder or default_folder())
    if chat:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    new = model.generate(ids, do_sample=False, max_new_tokens=max_tokens, **options)[0, ids.shape[1] :]
    before, whole = (tokenizer.decode(each, skip_special_tokens=True) for each in (ids[0], [*ids[0], *new]))
    # Where the limit cuts a character in two, transformers writes U+FFFD and we write nothing.
    return whole[len(before) :].removesuffix("\ufffd"), ids.shape[1], len(new)


def logprobs(prompt, token_ids):
    import torch

    tokenizer, model = _load(default_folder())
    ids = tokenizer(prompt)["input_ids"]
    with torch.no_grad():
        table = model(torch.tensor([ids + token_ids])).logits[0, len(ids) - 1 :].log_softmax(-1)
    return [float(table[position, token]) for position, token in enumerate(token_ids)]
