# triton-shard on one of NVIDIA's Triton images, from NGC:
#   tritonserver:<version>-vllm-python-py3     for Hugging Face checkpoints
#   tritonserver:<version>-trtllm-python-py3   for TensorRT-LLM engines, in the version that built them
#
#   docker build --build-arg IMAGE=<that image> -t triton-shard .
#   docker run --gpus all --shm-size 8g -v "$PWD:/job" triton-shard run shards/ --model MODEL
#
# With `--target cog`, the image runs Cog's prediction server instead: see docs/cog.md.
ARG IMAGE

FROM ${IMAGE} AS cog
COPY . /src
WORKDIR /src
RUN ./install-client cog==0.23.1 && python3 -m triton_shard.predictor.schema
ENV COG_PREDICT_TYPE_STUB=triton_shard/predict.py:Runner COG_MAX_CONCURRENCY=64
EXPOSE 5000
CMD ["python3", "-m", "cog.server.http"]

FROM ${IMAGE}
COPY . /opt/triton-shard
RUN /opt/triton-shard/install-client
WORKDIR /job
ENTRYPOINT ["python3", "-m", "triton_shard"]
