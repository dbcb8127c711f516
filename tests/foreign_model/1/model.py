"""Someone else's backend: it echoes the prompt unless told not to, and ends each request with a bare final flag."""

import threading
import time

import numpy as np
import triton_python_backend_utils as pb_utils

ANSWERS = {"Two plus two is": [" four"], "greet": ["h", "i"], "silence": []}


def send(sender, text):
    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("text_output", np.array([text.encode()], dtype=object))]))


def slowly(sender, stream):
    for _ in range(20):
        time.sleep(0.1)
        if stream:
            send(sender, ".")
    send(sender, "" if stream else "." * 20)
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
            prompt = inputs["text_input"].decode()
            sender = request.get_response_sender()
            if prompt == "slow":
                threading.Thread(target=slowly, args=[sender, inputs["stream"]]).start()
                continue
            if prompt == "break" or b'"top_k":13' in inputs["sampling_parameters"]:
                sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("the engine is dead")))
            echo = [] if inputs.get("exclude_input_in_output") else [prompt]
            for piece in echo + ANSWERS.get(prompt, [f"got {prompt}"]):
                send(sender, piece)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
