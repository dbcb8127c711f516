# triton-shard on one of NVIDIA's Triton images, from NGC:
#   tritonserver:<version>-vllm-python-py3     for Hugging Face checkpoints
#   tritonserver:<version>-trtllm-python-py3   for TensorRT-LLM engines, in the version that built them
#
#   docker build --build-arg IMAGE=<that image> -t triton-shard .
#   docker run --gpus all --shm-size 8g -v "$PWD:/job" triton-shard run shards/ --model MODEL
ARG IMAGE
FROM ${IMAGE}

COPY . /opt/triton-shard
RUN /opt/triton-shard/install-client

WORKDIR /job
ENTRYPOINT ["python3", "-m", "triton_shard"]
