"""Models on the Hugging Face Hub."""

import logging
import os
import re
import sys
from pathlib import Path

from triton_shard.errors import UsageError, WeightsError
from triton_shard.files import is_disk_full
from triton_shard.weights.cache import Entry, Mark, WeightsCache
from triton_shard.weights.layout import small_files, weight_files
from triton_shard.weights.urls import without_queries

log = logging.getLogger(__name__)

HUB_NAME = re.compile(r"(?P<repository>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>\S+))?")


def fetch_from_hub(repository: str, revision: str, cache: WeightsCache, *, with_weights: bool) -> Entry:
    """A cached entry is used as it is, with no look at the Hub."""
    source = repository if with_weights else f"{repository} (tokenizer)"
    if not with_weights and revision == "main" and (entry := cache.get(f"hub:{repository}@main", repository)):
        return entry
    if entry := cache.find(
        lambda mark: mark.source in (source, repository) and mark.revision == revision and not mark.derived
    ):
        return entry
    return cache.ensure(
        f"hub:{source}@{revision}",
        source,
        lambda folder: Mark(source, _download(repository, revision, folder, with_weights)),
        resumable=True,
    )


def _download(repository: str, revision: str, folder: Path, with_weights: bool) -> str:
    # These are read once, on import.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import httpx
    import huggingface_hub
    from huggingface_hub import errors

    log.info("Downloading %s from the Hugging Face Hub", repository)
    try:
        info = huggingface_hub.model_info(repository, revision=revision)
        listed = [file.rfilename for file in info.siblings or []]
        names = small_files(listed) + (weight_files(listed) if with_weights else [])
        # A killed download of an earlier commit may have left files that this one lacks.
        for stale in folder.iterdir():
            if stale.is_file() and stale.name not in names:
                stale.unlink()
        huggingface_hub.snapshot_download(repository, revision=info.sha, local_dir=folder, allow_patterns=names)
    except errors.GatedRepoError as error:
        raise UsageError(f"{repository} is gated: accept its terms on the Hub, and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"{repository} has no revision {revision!r} on the Hugging Face Hub") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"{repository!r} is neither a path here nor a model on the Hugging Face Hub. A private one needs HF_TOKEN."
        ) from error
    except (OSError, httpx.HTTPError) as error:
        if is_disk_full(error):
            raise
        cause = without_queries(str(error))  # The Hub redirects to signed URLs.
        raise WeightsError(f"could not download {repository} from the Hugging Face Hub: {cause}") from error
    return str(info.sha)
