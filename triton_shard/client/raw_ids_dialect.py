"""The dialect of TensorRT-LLM's `tensorrt_llm` model: token ids in and out, with all the text work left to us."""

import json
import secrets
from typing import Any

from triton_shard.client.tensors import Reply, RequestBuilder, Signature
from triton_shard.errors import ErrorCode, RowError, ServerError
from triton_shard.messages import Output, Request
from triton_shard.settings import Sampling
from triton_shard.text.completion import Completion, stop_ids_of
from triton_shard.text.constraints import choice_grammar
from triton_shard.text.tokenizer import Tokenizer

_MOST_TOP_K = 1024
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class RawIdsDialect:
    takes_ids = True

    def __init__(self, signature: Signature, tokenizer: Tokenizer) -> None:
        self._signature = signature
        self._tokenizer = tokenizer
        has = signature.has
        guides = has("guided_decoding_guide") and signature.parameters.get("guided_decoding_backend") == "xgrammar"
        supported = {name: has(name) for name in (*_PENALTIES, "temperature")} | {
            "top_k": has("runtime_top_k"),
            "top_p": has("runtime_top_p"),
            "min_p": False,
            "min_tokens": has("min_tokens") or has("min_length"),
            # Normalised, they are of the few tokens that top-k has left.
            "logprobs": has("return_log_probs") and not signature.is_set("normalize_log_probs", default=True),
            "json_schema": guides,
            "choice": guides,
        }
        self._unsupported = [name for name, is_supported in supported.items() if not is_supported]
        self._echoes = not (has("exclude_input_in_output") or signature.is_set("exclude_input_in_output", False))

    @staticmethod
    def matches(signature: Signature) -> bool:
        return signature.has("input_ids", "request_output_len") and "output_ids" in signature.outputs

    def check(self, sampling: Sampling) -> None:
        sampling.refuse(self._unsupported)
        if sampling.top_k > _MOST_TOP_K and not sampling.is_greedy:
            raise RowError(ErrorCode.INVALID_PARAMETER, f"TensorRT-LLM takes a top_k of at most {_MOST_TOP_K}")
        is_reshaped = sampling.temperature not in (0, 1) or sampling.min_tokens or sampling.is_constrained
        if sampling.logprobs and (is_reshaped or _penalties(sampling)):
            raise RowError(
                ErrorCode.INVALID_PARAMETER,
                "TensorRT-LLM gives the model's own logprobs only at temperature 0 or 1, "
                "with no penalty, min_tokens or constraint",
            )

    def encode(self, request_id: str, request: Request, *, stream: bool) -> tuple[Any, "_Decoder"]:
        prompt_ids, sampling, signature = request.prompt.ids, request.sampling, self._signature
        stop_ids, main_eos = stop_ids_of(self._tokenizer, sampling), self._tokenizer.main_eos
        # The server has one end id. Other stop ids go as words, unless they are to be passed over at first.
        end_id = main_eos if main_eos in stop_ids else min(stop_ids, default=None)
        words = sorted(stop_ids - {end_id})
        sends_words = words and not sampling.min_tokens and signature.has("stop_words_list")
        stream = signature.is_decoupled and bool(stream or sampling.stop or (words and not sends_words))

        outputs = ["output_ids", "sequence_length", *["output_log_probs"] * sampling.logprobs]
        builder = self._begin(request_id, prompt_ids, sampling.max_tokens, outputs)
        builder.add(streaming=stream, exclude_input_in_output=True, end_id=end_id, pad_id=end_id)
        if sends_words:
            builder.add_array("stop_words_list", [*words, *range(1, len(words) + 1)], rows=2)
        if sampling.is_greedy:
            builder.add(runtime_top_k=1)
        else:
            # A temperature alone would not sample, and a seed that is left out is always 0.
            seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
            builder.add(temperature=sampling.temperature, runtime_top_k=max(0, sampling.top_k), seed=seed)
            builder.add(runtime_top_p=sampling.top_p, random_seed=seed)
        least = sampling.min_tokens or None
        builder.add(min_tokens=least, min_length=least, return_log_probs=sampling.logprobs or None)
        builder.add(**_penalties(sampling))
        if sampling.is_constrained:
            guide = choice_grammar(sampling.choice) if sampling.choice else json.dumps(sampling.json_schema)
            kind = b"ebnf_grammar" if sampling.choice else b"json_schema"
            builder.add(guided_decoding_guide_type=kind, guided_decoding_guide=guide.encode())
        completion = Completion(self._tokenizer, prompt_ids, sampling, unmasked=sampling.min_tokens)
        echo = prompt_ids if self._echoes and not stream else []
        return builder.message, _Decoder(completion, echo, can_stop=end_id is not None, logprobs=sampling.logprobs)

    def encode_stop(self, request_id: str) -> Any | None:
        if not self._signature.has("stop"):
            return None
        builder = self._begin(request_id, [0], 1, [])
        builder.add(stop=True)
        return builder.message

    def _begin(self, request_id: str, prompt_ids: list[int], max_tokens: int, outputs: list[str]) -> RequestBuilder:
        builder = RequestBuilder(
            self._signature, request_id, [each for each in outputs if each in self._signature.outputs]
        )
        builder.add_array("input_ids", prompt_ids)
        builder.add(input_lengths=len(prompt_ids), request_output_len=max_tokens)
        return builder


def _penalties(sampling: Sampling) -> dict[str, float]:
    return {name: value for name in _PENALTIES if (value := getattr(sampling, name)) != (name == "repetition_penalty")}


class _Decoder:
    def __init__(self, completion: Completion, echo: list[int], *, can_stop: bool, logprobs: bool) -> None:
        self._completion = completion
        self._echo = echo
        self._can_stop = can_stop
        self._wants_logprobs = logprobs

    def feed(self, reply: Reply) -> Output:
        token_ids = reply.values("output_ids", "INT32")
        if reply.has("sequence_length"):
            del token_ids[reply.first_uint32("sequence_length") :]
        if self._echo and token_ids:
            if token_ids[: len(self._echo)] != self._echo:
                raise ServerError("the server's config says that it repeats the prompt, and its reply does not")
            token_ids, self._echo = token_ids[len(self._echo) :], []
        logprobs = []
        if self._wants_logprobs and token_ids:
            # A stream has those of the new tokens, or of all so far.
            logprobs = reply.values("output_log_probs", "FP32")[-len(token_ids) :]
            if len(logprobs) < len(token_ids):
                raise ServerError("the server sent tokens without their logprobs")
        if not self._completion.feed(token_ids, logprobs) and reply.is_final:
            # Some versions keep the end id to themselves.
            self._completion.end("stop" if self._can_stop else "length")
        return self._completion.take()
