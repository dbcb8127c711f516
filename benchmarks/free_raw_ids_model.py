"""TensorRT-LLM's raw-id model at no cost. It sends a message for each token only when asked to stream."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        recital = json.loads(args["model_config"])["parameters"]["tokens"]["string_value"]
        self.tokens = np.array([[json.loads(recital)]], np.int32)

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().ravel()[0] for tensor in request.inputs()}
            sender, count = request.get_response_sender(), int(inputs["request_output_len"])
            size = 1 if inputs.get("streaming") else count
            for start in range(0, count, size):
                ids = pb_utils.Tensor("output_ids", self.tokens[:, :, start : start + size])
                length = pb_utils.Tensor("sequence_length", np.array([[size]], np.int32))
                flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL * (start + size == count)
                sender.send(pb_utils.InferenceResponse([ids, length]), flags=flags)
