"""Converts a checkpoint to OpenVINO's format: `python -m triton_shard.engines.openvino_convert SOURCE DEST`."""

import sys

from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig

if __name__ == "__main__":
    source, destination, *flags = sys.argv[1:]
    main_export(
        source,
        destination,
        task="text-generation-with-past",
        library_name="transformers",
        # Keeps the checkpoint's own precision. With no config, models above 1B parameters would be quantized to int8.
        ov_config=OVConfig(dtype="auto"),
        convert_tokenizer=True,
        trust_remote_code="--trust-remote-code" in flags,
    )
