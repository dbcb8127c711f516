"""Someone else's backend: it echoes the prompt unless told not to, and ends each request with a bare final flag."""

import numpy as np
import triton_python_backend_utils as pb_utils

ANSWERS = {"Two plus two is": [" four"], "greet": ["h", "i"], "silence": []}


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
            prompt = inputs["text_input"].decode()
            sender = request.get_response_sender()
            if prompt == "break":
                sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("the engine is dead")))
            echo = [] if inputs.get("exclude_input_in_output") else [prompt]
            for piece in echo + ANSWERS.get(prompt, [f"got {prompt}"]):
                tensor = pb_utils.Tensor("text_output", np.array([piece.encode()], dtype=object))
                sender.send(pb_utils.InferenceResponse([tensor]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
