# Serves a Hugging Face checkpoint on a GPU with vLLM. For a TensorRT-LLM engine, see docs/cog.md.
build:
  gpu: true
  cuda: "12.8"
  python_version: "3.12"
  python_requirements: cog-requirements.txt
  sdk_version: "0.23.1"
run: "triton_shard/predict.py:Runner"
