"""Engine folders, repositories and a backend folder that put the stand-in behind a real Triton."""

import json
import shutil
import tempfile
from pathlib import Path

from triton_shard.server.runtime import find_runtime

MODEL = Path(__file__).with_name("model.py")

_OLD_RAW_IDS = {
    "INT32": "input_lengths request_output_len end_id pad_id runtime_top_k min_length",
    "FP32": "temperature runtime_top_p repetition_penalty presence_penalty frequency_penalty",
    "UINT64": "random_seed",
    "BOOL": "streaming stop",
}
_LLM_API = {
    "INT32": "sampling_param_max_tokens sampling_param_top_k",
    "FP32": " ".join(
        f"sampling_param_{name}" for name in ("temperature", "top_p", "frequency_penalty", "presence_penalty")
    ),
    "UINT64": "sampling_param_seed",
    "BOOL": "streaming stop return_finish_reason sampling_param_exclude_input_from_output",
}


def tensor(kind, name, datatype, dims="1", more=""):
    return f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: [{dims}] {more} }}\n'


def _scalars(names_by_type):
    pairs = [(name, datatype) for datatype, names in names_by_type.items() for name in names.split()]
    return "".join(tensor("input", *pair, more="optional: true") for pair in pairs)


_IDS_IN, _IDS_OUT = tensor("input", "input_ids", "INT32", "-1"), tensor("output", "output_ids", "INT32", "-1, -1")
# As early releases have it: not decoupled, with the old names, and with the prompt in its reply.
OLD_RAW_IDS = f"max_batch_size: 8\n{_IDS_IN}{_scalars(_OLD_RAW_IDS)}{_IDS_OUT}"
OLD_RAW_IDS += tensor("output", "sequence_length", "INT32", "-1")
LLM_API = "model_transaction_policy { decoupled: true }\n" + tensor("input", "text_input", "STRING", "-1")
LLM_API += _scalars(_LLM_API) + "".join(
    tensor("output", name, "STRING", "-1") for name in ("text_output", "finish_reason")
)
ENSEMBLE = f"""platform: "ensemble" max_batch_size: 8
{tensor("input", "words", "INT32", "-1")}{tensor("output", "answer", "INT32", "-1, -1")}
ensemble_scheduling {{ step {{
  model_name: "inner" model_version: -1
  input_map {{ key: "input_ids" value: "words" }} output_map {{ key: "output_ids" value: "answer" }}
}} }}"""


def write_model(repository, name, config, backend="python", **parameters):
    (repository / name / "1").mkdir(parents=True)
    if "ensemble" not in config:
        config += f'backend: "{backend}"\ninstance_group {{ kind: KIND_CPU }}\n'
    if backend == "python" and "ensemble" not in config:
        shutil.copy(MODEL, repository / name / "1")
    for key, value in parameters.items():
        config += f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(str(value))} }} }}\n'
    (repository / name / "config.pbtxt").write_text(config)
    return repository


def write_engine(folder, tokenizer, mapping=None, **build):
    """As cog-triton's tarballs hold it."""
    folder.mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    pretrained = {"max_position_embeddings": 8192, "mapping": mapping or {"tp_size": 1}}
    config = {"version": "0.19.0", "pretrained_config": pretrained, "build_config": {"max_seq_len": 1024, **build}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "rank0.engine").write_bytes(b"built")
    return folder


def backend_argument(folder):
    """The `--triton-arg` that gives Triton a `tensorrtllm` backend."""
    backends = find_runtime(None).backend_directory(Path(tempfile.mkdtemp(dir=folder.parent)))
    library = backends / "python" / "libtriton_python.so"
    content = library.read_bytes()
    library.unlink()
    library.write_bytes(content)  # Triton does not follow a link out of the folder.
    (backends / "tensorrtllm").mkdir()
    shutil.copy(MODEL, backends / "tensorrtllm")
    return f"--backend-directory={backends}"
