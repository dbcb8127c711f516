"""Choices and replies of other backends that the real model in test_behaviours.py cannot be made to show."""

import struct

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2, service_pb2

from tests import tensorrt_llm, tiny_model
from tests.tensorrt_llm import LLM_API, OLD_RAW_IDS, tensor
from tests.tiny_model import EOS, OTHER_EOS, ids
from triton_shard.client.channel import Endpoint
from triton_shard.client.connection import Target, _choose_model
from triton_shard.client.llm_api_dialect import LlmApiDialect
from triton_shard.client.raw_ids_dialect import RawIdsDialect
from triton_shard.client.tensors import Reply, Signature
from triton_shard.errors import RowError, ServerError, UsageError
from triton_shard.messages import Request
from triton_shard.server.deployment import template_folder
from triton_shard.settings import Sampling
from triton_shard.text.model_files import read_tokenizer_spec
from triton_shard.text.tokenizer import Tokenizer

RAW_IDS = (template_folder("tensorrt_llm") / "config.pbtxt").read_text()
BLS = tensor("input", "text_input", "STRING") + tensor("input", "max_tokens", "INT32")


def config(text, name="m"):
    return text_format.Parse(f'name: "{name}"\n{text}', model_config_pb2.ModelConfig())


def reply(*, final=False, **outputs):
    message = service_pb2.ModelStreamInferResponse()
    message.infer_response.parameters["triton_final_response"].bool_param = final
    for name, value in outputs.items():
        message.infer_response.outputs.add(name=name)
        if isinstance(value, str):
            content = struct.pack("<I", len(value.encode())) + value.encode()
        else:
            content = struct.pack(f"<{len(value)}i", *value)
        message.infer_response.raw_output_contents.append(content)
    return Reply(message)


@pytest.fixture
def begin(tmp_path):
    """A request's inputs, and its decoder."""
    tokenizer = Tokenizer(read_tokenizer_spec(tiny_model.write_model(tmp_path / "model")))

    def encode(kind, text, *, stream=False, **sampling):
        dialect, request = (
            kind(Signature.of(config(text)), tokenizer),
            Request(tokenizer.encode("a"), Sampling(**sampling)),
        )
        dialect.check(request.sampling)
        message, decoder = dialect.encode("1", request, stream=stream)
        return dict(zip((each.name for each in message.inputs), message.raw_input_contents, strict=True)), decoder

    return encode


def test_a_wrapper_gives_way_to_its_inner_model():
    texts = {"tensorrt_llm": OLD_RAW_IDS, "inner": RAW_IDS, "bls": BLS, "ensemble": tensorrt_llm.ENSEMBLE, "other": ""}

    def chosen(wanted, *names):
        return _choose_model(
            {name: config(texts[name], name) for name in names or texts}, Target(Endpoint("h:1"), wanted)
        ).name

    assert [chosen("bls"), chosen("ensemble"), chosen(None, "inner", "ensemble", "bls")] == [
        "tensorrt_llm",
        "inner",
        "inner",
    ]
    with pytest.raises(UsageError, match=r"--triton-model.*tensorrt_llm, inner$"):
        chosen(None)
    with pytest.raises(UsageError, match="other at h:1 has neither"):
        chosen("other")


def test_every_eos_id_ends_a_raw_request_on_the_server_or_else_here(begin):
    inputs, decoder = begin(RawIdsDialect, RAW_IDS)
    assert (inputs["end_id"], inputs["stop_words_list"]) == (struct.pack("<i", EOS), struct.pack("<2i", OTHER_EOS, 1))
    assert inputs["streaming"] == b"\0"
    output = decoder.feed(reply(output_ids=ids("A", OTHER_EOS), final=True))
    assert (output.text, output.finish_reason, output.output_tokens) == ("A", "stop", 2)

    inputs, decoder = begin(RawIdsDialect, RAW_IDS, min_tokens=2)  # The server can hold back only its one end id.
    assert (inputs["streaming"], "stop_words_list" in inputs) == (b"\1", False)
    reasons = [decoder.feed(reply(output_ids=[token])).finish_reason for token in ids(OTHER_EOS, "A", OTHER_EOS)]
    assert reasons == [None, None, "stop"]


def test_only_declared_inputs_are_sent_and_a_missing_echo_is_no_result(begin):
    inputs, decoder = begin(RawIdsDialect, OLD_RAW_IDS, temperature=1, seed=5, min_tokens=1, stream=True)
    assert {"random_seed", "min_length"} <= inputs.keys() and not {"seed", "min_tokens"} & inputs.keys()
    with pytest.raises(ServerError, match="repeats the prompt"):
        decoder.feed(reply(output_ids=ids(*"wxyz"), final=True))


@pytest.mark.parametrize(
    "sampling", [{"temperature": 1, "top_k": 1025}, {"temperature": 0.5, "logprobs": True}], ids=str
)
def test_what_tensorrt_llm_would_answer_otherwise_is_refused(begin, sampling):
    with pytest.raises(RowError, match="TensorRT-LLM"):
        begin(RawIdsDialect, RAW_IDS, **sampling)


def test_cumulative_text_becomes_pieces_with_no_half_character(begin):
    _, decoder = begin(LlmApiDialect, LLM_API, stream=True)
    pieces = [decoder.feed(reply(text_output=text)).text for text in ("A", "A\ufffd", "A雨", "A雨B")]
    assert pieces == ["A", "", "雨", "B"]
    with pytest.raises(ServerError, match="'timeout'"):
        decoder.feed(reply(text_output="A雨B", finish_reason="timeout", final=True))
