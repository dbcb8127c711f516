"""Models that come as a tarball."""

import logging
from pathlib import Path

from triton_shard.files import stamp
from triton_shard.weights.cache import Entry, Mark, WeightsCache
from triton_shard.weights.layout import find_model_folder
from triton_shard.weights.meter import Meter
from triton_shard.weights.options import DownloadOptions
from triton_shard.weights.urls import is_url, shown, unsigned

log = logging.getLogger(__name__)


def fetch_tarball(source: str, sha256: str | None, cache: WeightsCache) -> Entry:
    """`source` is a URL or an absolute path. The entry's revision is the tarball's SHA-256."""
    name = shown(source)
    if sha256 and (entry := cache.find(lambda mark: mark.revision == f"sha256:{sha256}" and not mark.derived)):
        return entry

    def build(folder: Path) -> Mark:
        # A cached model needs none of the downloader's imports.
        from triton_shard.weights.download import Downloader
        from triton_shard.weights.transfer import unpack

        log.info("%s %s into %s", "Downloading" if is_url(source) else "Unpacking", name, cache.root)
        with Meter() as meter, Downloader(DownloadOptions(), meter) as downloader:
            digest = unpack(downloader, source, folder, sha256, digest_wanted=True)
        log.info("Got %s", meter.summary())
        find_model_folder(folder, name)  # What is no model is not kept.
        return Mark(name, f"sha256:{digest}")

    version = unsigned(source) if is_url(source) else ascii(stamp(Path(source)))
    return cache.ensure(f"tarball:{version}#{sha256 or ''}", name.rpartition("/")[2] or "tarball", build)
