"""The engine for any causal checkpoint, on CUDA or the CPU, whole or split across mpirun's ranks."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.distributed import DistributedConfig

from triton_shard.engines.host import start_vital_thread
from triton_shard.engines.lockstep import Ranks
from triton_shard.engines.protocol import Advance
from triton_shard.engines.torch_sampler import Choices, Sampler
from triton_shard.engines.transformers_batchers import Batcher, ContinuousBatcher, OneByOne, can_be_paged
from triton_shard.errors import UsageError, some_of
from triton_shard.messages import HostedModel
from triton_shard.settings import Sampling
from triton_shard.text.model_files import read_model_config, read_tokenizer_spec
from triton_shard.text.model_shape import checked_lengths
from triton_shard.text.tokenizer import Tokenizer

_LENGTH_WITHOUT_A_LIMIT = 2**20


class _Orders(NamedTuple):
    """All that has happened since the last step."""

    chosen: list[int]
    added: dict[int, Sequence[int]]
    removed: list[int]


class TransformersEngine:
    """Only rank 0 has requests, and only it samples. Every rank carries out the same orders on its own slice."""

    unsupported: tuple[str, ...] = ()

    def __init__(self, model: HostedModel) -> None:
        longest = checked_lengths(model, read_model_config(Path(model.weights)))
        self._ranks = Ranks()
        self._device = _join_ranks(model, self._ranks)
        network = _load(model, self._device)
        if model.tp > 1 and not (network.tp_plan and can_be_paged(network)):
            raise UsageError(f"transformers cannot split a {network.config.model_type} model: use --tp 1")
        self._batcher: Batcher = ContinuousBatcher(network, model) if can_be_paged(network) else OneByOne(network)
        self.num_gpus = model.gpus
        self.vocab_size: int = network.config.get_text_config().vocab_size
        self.kv_cache_tokens = self._batcher.kv_cache_tokens
        if model.max_model_len and self.kv_cache_tokens and model.max_model_len > self.kv_cache_tokens:
            raise UsageError(f"--max-model-len is above the {self.kv_cache_tokens} tokens that the KV cache holds")
        self.max_model_len = min(filter(None, (longest, self.kv_cache_tokens, _LENGTH_WITHOUT_A_LIMIT)))
        eos_id = Tokenizer(read_tokenizer_spec(Path(model.tokenizer))).main_eos
        self._sampler = Sampler(Path(model.tokenizer, "tokenizer.json"), self.vocab_size, eos_id)
        self._requests: dict[int, Choices] = {}
        self._orders = _Orders([], {}, [])
        held = sum(getattr(each, "_local_tensor", each).numel() for each in network.parameters())
        print(f"Rank {self._ranks.rank} holds {held} weights on {self._device}, with {type(self._batcher).__name__}.")
        if self._ranks.rank:
            start_vital_thread(self._follow, "follower")

    def add(self, request_id: int, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]) -> None:
        self._requests[request_id] = self._sampler.begin(prompt_ids, sampling, stop_ids)
        self._orders.added[request_id] = prompt_ids

    def abort(self, request_id: int) -> None:
        del self._requests[request_id]
        if self._orders.added.pop(request_id, None) is None:
            self._orders.removed.append(request_id)

    def step(self) -> Iterator[Advance]:
        orders, self._orders = self._orders, _Orders([], {}, [])
        self._ranks.order(orders)
        reading, due, logits = self._carry_out(orders)
        yield from map(Advance, reading)
        if not due:
            return
        requests = [self._requests[request_id] for request_id in due]
        with torch.no_grad():
            tokens, logprobs = self._sampler.choose(logits, requests)
        self._orders.chosen.extend(tokens)
        for row, (request_id, request) in enumerate(zip(due, requests, strict=True)):
            yield Advance(request_id, tokens[row : row + 1], logprobs[row : row + 1], request.accept(tokens[row]))

    def _follow(self) -> None:
        for orders in self._ranks.orders():
            self._carry_out(orders)

    def _carry_out(self, orders: _Orders) -> tuple[list[int], list[int], Any]:
        if self.num_gpus:
            torch.cuda.set_device(self._device)  # Each thread has its own.
        with torch.no_grad():
            self._batcher.accept(orders.chosen)
            for request_id in orders.removed:
                self._batcher.remove(request_id)
            for request_id, prompt_ids in orders.added.items():
                self._batcher.add(request_id, prompt_ids)
            return self._batcher.forward()


def _join_ranks(model: HostedModel, ranks: Ranks) -> torch.device:
    device = torch.device("cuda", ranks.rank) if model.gpus else torch.device("cpu")
    if model.gpus:
        if torch.cuda.device_count() < model.gpus or not torch.cuda.is_available():
            raise UsageError(
                f"torch {torch.__version__} cannot use this host's GPUs: install a build for its CUDA driver, "
                "or give --gpus 0 to use the CPU"
            )
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ:
        # Under mpirun, torch would take one thread.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks.size))
    if ranks.size > 1:
        os.environ["LOCAL_RANK"] = str(ranks.rank)
        # The launcher gives each replica a temporary folder of its own. A file needs no port.
        store = torch.distributed.FileStore(str(Path(tempfile.gettempdir(), "ranks")), ranks.size)
        backend = "nccl" if model.gpus else "gloo"
        torch.distributed.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.size)
    return device


def _load(model: HostedModel, device: torch.device) -> Any:
    options: dict[str, Any] = {"device_map": device}
    if model.tp > 1:
        options = {
            "distributed_config": DistributedConfig(tp_size=model.tp),
            "device_mesh": torch.distributed.init_device_mesh(device.type, (model.tp,)),
        }
    transformers.logging.disable_progress_bar()
    network, report = transformers.AutoModelForCausalLM.from_pretrained(
        model.weights,
        dtype=model.identity.dtype,
        trust_remote_code=model.trust_remote_code,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers.
        raise UsageError(f"{model.identity.model} lacks weights that a causal model needs: {some_of(missing)}")
    return network
