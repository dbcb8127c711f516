"""Converts a checkpoint to OpenVINO's format: `python -m triton_shard.engines.openvino_convert SOURCE DEST`."""

import sys
import tempfile
from pathlib import Path

import openvino
from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig


def _compress(path: Path) -> None:
    import nncf

    model = nncf.compress_weights(openvino.Core().read_model(path), mode=nncf.CompressWeightsMode.INT8_ASYM)
    # The old files are mapped into memory until the new ones are whole.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        openvino.save_model(model, Path(folder, path.name), compress_to_fp16=False)
        for file in Path(folder).iterdir():
            file.replace(path.with_name(file.name))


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
    if "--int8" in flags:
        _compress(Path(destination, "openvino_model.xml"))
