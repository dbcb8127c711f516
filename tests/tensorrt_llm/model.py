"""Stands in for TensorRT-LLM's two backends: their tensors and their habits, with a real model on transformers.

Config parameters: `checkpoint` is the model, `trace` a file that gets a byte for each token made, and `hides_end_id`
keeps the end id out of the replies. With no `checkpoint`, a rank only notes its start.
"""

import json
import os
import threading
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.parameters = {name: value["string_value"] for name, value in config["parameters"].items()}
        self.is_decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
        self.stopped = set()
        self.lock = threading.Lock()
        if "checkpoint" not in self.parameters:
            with Path(self.parameters["trace"]).open("a") as trace:
                rank = {
                    "event": "loading",
                    "rank": int(os.environ["OMPI_COMM_WORLD_RANK"]),
                    "model": args["model_name"],
                }
                trace.write(json.dumps(rank | self.parameters) + "\n")
            return
        import torch
        import transformers

        torch.set_num_threads(2)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.parameters["checkpoint"], dtype="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.parameters["checkpoint"])

    def execute(self, requests):
        if not self.is_decoupled:
            return [list(self.answer(request, lambda: False))[-1][0] for request in requests]
        for request in requests:
            threading.Thread(target=self.stream, args=[request], daemon=True).start()
        return None

    def stream(self, request):
        sender = request.get_response_sender()
        for response, is_last in self.answer(request, sender.is_cancelled):
            sender.send(response, flags=FINAL if is_last else 0)

    def answer(self, request, is_cancelled):
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        inputs = {name: array.ravel().tolist()[0] for name, array in tensors.items()}
        is_raw = "input_ids" in inputs
        if inputs.get("stop"):
            self.stopped.add(request.request_id())
            error = None if is_raw else pb_utils.TritonError("Request cancelled by client")
            yield pb_utils.InferenceResponse([], error), True
            return
        try:
            if inputs.get("streaming") and not self.is_decoupled:
                raise ValueError("Streaming is only supported in decoupled mode.")
            dialect = self.raw_ids if is_raw else self.llm_api
            yield from dialect(inputs, tensors, lambda: is_cancelled() or request.request_id() in self.stopped)
        except ValueError as error:
            yield pb_utils.InferenceResponse([], pb_utils.TritonError(str(error))), True

    def raw_ids(self, inputs, tensors, is_over):
        prompt = tensors["input_ids"][0].tolist()
        assert inputs["input_lengths"] == len(prompt)
        words = []
        if "stop_words_list" in tensors:
            joined, ends = tensors["stop_words_list"][0].tolist()
            words = [joined[start:end] for start, end in zip([0, *ends], ends, strict=False) if end > 0]
        options = inputs | {"top_k": inputs.get("runtime_top_k", 0), "top_p": inputs.get("runtime_top_p", 0)}
        options |= {"seed": inputs.get("seed", inputs.get("random_seed", 0))}
        options |= {"min_tokens": inputs.get("min_tokens", inputs.get("min_length", 0))}
        excludes = inputs.get("exclude_input_in_output", self.parameters.get("exclude_input_in_output") == "true")
        unsent, logprobs = [] if inputs.get("streaming") or excludes else list(prompt), []
        for token, logprob, reason in self.generate(prompt, inputs["request_output_len"], options, words, is_over):
            if not (token == options.get("end_id") and self.parameters.get("hides_end_id")):
                unsent.append(token)
                logprobs.append(logprob)
            if reason or inputs.get("streaming"):
                outputs = {
                    "output_ids": np.array([[[*unsent, -1]]], dtype=np.int32),
                    "sequence_length": np.array([[len(unsent)]], dtype=np.int32),
                    "output_log_probs": np.array([[logprobs]], dtype=np.float32),
                }
                yield pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()]), bool(reason)
                unsent = []

    def llm_api(self, inputs, _, is_over):
        options = {name.removeprefix("sampling_param_"): value for name, value in inputs.items()}
        options |= {"end_id": self.tokenizer.eos_token_id}
        prompt = self.tokenizer(inputs["text_input"].decode())["input_ids"]
        shown = [] if options.get("exclude_input_from_output") else list(prompt)
        for token, _, reason in self.generate(prompt, options.get("max_tokens", 32), options, [], is_over):
            shown.append(token)
            if reason or inputs.get("streaming"):
                outputs = {"text_output": self.tokenizer.decode(shown, skip_special_tokens=True)}
                outputs |= {"finish_reason": str(reason)} if inputs.get("return_finish_reason") else {}
                tensors = [pb_utils.Tensor(name, np.array([text.encode()], object)) for name, text in outputs.items()]
                yield pb_utils.InferenceResponse(tensors), bool(reason)

    def generate(self, prompt, most, options, words, is_over):
        import torch
        import transformers

        if options.get("top_k", 0) > 1024:
            raise ValueError("topK is above its limit")
        generator, matcher = torch.Generator().manual_seed(options.get("seed", 0)), self.matcher(options)
        ids, cache = list(prompt), None
        for made in range(1, most + 1):
            with self.lock, torch.no_grad():
                output = self.model(torch.tensor([ids[-1:] if cache else ids]), past_key_values=cache, use_cache=True)
            cache, logits, history = output.past_key_values, output.logits[:, -1], torch.tensor([ids])
            logits = transformers.RepetitionPenaltyLogitsProcessor(float(options.get("repetition_penalty", 1)))(
                history, logits
            )
            counts = torch.bincount(history[0], minlength=logits.shape[1])  # The prompt's tokens count too.
            logits -= options.get("frequency_penalty", 0) * counts + options.get("presence_penalty", 0) * (counts > 0)
            if made <= options.get("min_tokens", 0) and "end_id" in options:
                logits[0, options["end_id"]] = -torch.inf
            if matcher:
                logits[0, torch.tensor(list(matcher.compute_logit_bias()[: logits.shape[1]])) == 0] = -torch.inf
            logits /= options.get("temperature", 1)
            logprobs = logits.log_softmax(-1)[0]
            top_k, top_p = options.get("top_k", 0), options.get("top_p", 0)
            if top_k or not top_p:  # With neither, it is greedy.
                logits = transformers.TopKLogitsWarper(top_k or 1)(history, logits)
            logits = transformers.TopPLogitsWarper(top_p or 1)(history, logits)
            ids.append(int(torch.multinomial(logits.softmax(-1), 1, generator=generator)))
            if matcher:
                matcher.consume_token(ids[-1])
            with Path(self.parameters.get("trace", os.devnull)).open("a") as trace:
                trace.write(".")
            has_stopped = ids[-1] == options.get("end_id") or any(ids[-len(word) :] == word for word in words)
            reason = "stop" if has_stopped else "cancelled" if is_over() else "length" if made == most else None
            yield ids[-1], float(logprobs[ids[-1]]), reason
            if reason:
                return

    def matcher(self, options):
        if "guided_decoding_guide" not in options:
            return None
        import llguidance.hf

        kind = {b"json_schema": "json_schema", b"ebnf_grammar": "gbnf"}[options["guided_decoding_guide_type"]]
        grammar = llguidance.grammar_from(kind, options["guided_decoding_guide"].decode())
        matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(self.tokenizer), grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"the grammar cannot be compiled: {matcher.get_error()}")
        return matcher
