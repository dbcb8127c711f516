"""Answers as NVIDIA's vLLM backend was recorded to, and fails any request that the recording does not hold."""

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

CASES = json.loads(Path(__file__).with_name("recording.json").read_text())["cases"].values()
TYPES = {"BYTES": object, "UINT32": np.uint32, "FP32": np.float32}
# Of vLLM's SamplingParams.
DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "min_tokens": 0, "n": 1, "ignore_eos": False}
DEFAULTS |= {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "stop": [], "stop_token_ids": []}


def meaning(inputs):
    parameters = DEFAULTS | json.loads(inputs["sampling_parameters"])
    if "structured_outputs" in parameters:
        parameters["structured_outputs"] = json.loads(parameters["structured_outputs"])
    parameters["logprobs"] = "logprobs" in parameters  # The recording has alternatives too, which we pass over.
    if not parameters["temperature"]:
        parameters.pop("seed", None)
    is_streamed = bool(inputs.get("stream"))
    return inputs["text_input"], parameters, is_streamed, inputs.get("exclude_input_in_output", is_streamed)


def tensor(output):
    values = [value.encode() if output["dtype"] == "BYTES" else float(value) for value in output["values"]]
    return pb_utils.Tensor(output["name"], np.array(values, TYPES[output["dtype"]]).reshape(output["shape"]))


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            values = {each.name(): each.as_numpy().item() for each in request.inputs()}
            asked = meaning({name: each.decode() if isinstance(each, bytes) else each for name, each in values.items()})
            unknown = [{"error": f"not recorded: {asked}", "final": True, "outputs": []}]
            sender = request.get_response_sender()
            for reply in next((case["responses"] for case in CASES if meaning(case["inputs"]) == asked), unknown):
                error = pb_utils.TritonError(reply["error"]) if reply["error"] else None
                response = pb_utils.InferenceResponse(list(map(tensor, reply["outputs"])), error)
                sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL * reply["final"])
