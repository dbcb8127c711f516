"""A worker's view of job.json, which another worker may write at any time until it exists."""

from triton_shard.errors import RowError, UsageError
from triton_shard.job.folder import JobFolder
from triton_shard.job.manifest import Manifest, check_model, establish_manifest, read_manifest, settle_settings
from triton_shard.messages import ModelIdentity
from triton_shard.settings import Settings


class JobIdentity:
    def __init__(self, folder: JobFolder, given: Settings) -> None:
        self.folder = folder
        self.given = self.settings = given
        self.manifest: Manifest | None = None

    def adopt(self) -> None:
        manifest = read_manifest(self.folder)
        if self.manifest and manifest != self.manifest:
            raise UsageError(f"the job in {self.folder.root} was changed or removed while this worker was away")
        self.manifest = manifest
        self.settings = settle_settings(self.folder, manifest, self.given)
        self.check_sampling()

    def check_sampling(self) -> None:
        try:
            self.settings.sampling.refuse(unsupported=())
        except RowError as error:
            raise UsageError(f"{error}: give --temperature") from error

    def accept(self, model: ModelIdentity) -> None:
        if self.manifest:
            check_model(self.folder, self.manifest, model)

    def establish(self, model: ModelIdentity) -> None:
        """Call this once all is ready to work, so that a mistake which keeps rows from running is not pinned."""
        if self.manifest is None:
            before = self.settings
            establish_manifest(self.folder, model, before)
            self.adopt()
            if any(
                getattr(before, group) != getattr(self.settings, group) for group in ("inputs", "prompt", "tokens")
            ) or (before.server.max_model_len != self.settings.server.max_model_len):
                raise UsageError("another worker has just begun this job with other settings: run again to adopt them")
        self.accept(model)
