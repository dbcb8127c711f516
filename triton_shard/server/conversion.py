"""Converts a checkpoint for OpenVINO, in a process of its own and under the cache's lock."""

import logging
import sys
from pathlib import Path

from triton_shard.errors import WeightsError
from triton_shard.server.guard import GuardedProcess
from triton_shard.server.logs import failure_report
from triton_shard.server.runtime import child_environment
from triton_shard.settings import ServerSettings
from triton_shard.weights.cache import Mark, WeightsCache
from triton_shard.weights.sources import Checkpoint

log = logging.getLogger(__name__)


def converted(checkpoint: Checkpoint, settings: ServerSettings) -> Path:
    """The folder of the converted model, which is made on first use."""
    form = "openvino-int8" if settings.dtype == "int8" else "openvino"

    def convert(folder: Path) -> Mark:
        log.info("Converting %s for OpenVINO. This happens once.", checkpoint.source)
        command = [sys.executable, "-m", "triton_shard.engines.openvino_convert", str(checkpoint.folder), str(folder)]
        command += ["--trust-remote-code"] if settings.trust_remote_code else []
        command += ["--int8"] if settings.dtype == "int8" else []
        conversion_log = folder.parent / "conversion.log"
        process = GuardedProcess(command, child_environment(), conversion_log)
        try:
            status = process.exit_status(wait=None)
        finally:
            process.stop()
        if status:
            kept_log = conversion_log.replace(cache.root / "failed-conversion.log")
            raise WeightsError(
                f"{checkpoint.source} could not be converted for OpenVINO (status {status}):{failure_report(kept_log)}"
            )
        return Mark(checkpoint.source, checkpoint.revision, derived=form)

    cache = WeightsCache(settings.weights_dir)
    # Named by content alone, so that a moved folder is not converted again.
    return cache.ensure(f"{form}:{checkpoint.revision}", form, convert).files
