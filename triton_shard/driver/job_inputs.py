"""Matches the command's INPUT with a job folder."""

import glob
import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from triton_shard.driver.watch import Admitted
from triton_shard.errors import UsageError, some_of
from triton_shard.job.fingerprint import ChangedError, delete_input, has_changed
from triton_shard.job.folder import JobFolder
from triton_shard.job.roster import enrol, read_roster
from triton_shard.job.shard_status import read_status
from triton_shard.settings import JobSettings
from triton_shard.shards.discovery import Shard, ShardFinder, natural_order

log = logging.getLogger(__name__)


class JobInputs:
    def __init__(self, inputs: Sequence[str], output: Path | None, settings: JobSettings) -> None:
        self.folder = JobFolder(output.expanduser() if output else _default_output(inputs))
        self._settings = settings
        self._finder = _finder(inputs)
        self._refused: set[str] = set()
        if self.folder.root.resolve() in (Path(given).expanduser().resolve() for given in inputs):
            raise UsageError(f"the job folder {self.folder.root} cannot be the input itself: use another -o")
        # A job's own deletions may have left nothing.
        self.at_start = self.find(may_be_gone=settings.delete_input and self.folder.exists())
        if not self.at_start and not settings.watch and not (settings.delete_input and self.folder.exists()):
            raise self._finder.nothing_found()
        if (
            theirs := next(filter(Path.exists, (self.folder.stats, self.folder.trial)), None)
        ) and not self.folder.manifest.exists():
            raise UsageError(f"{theirs} is not a job's, and would be replaced: use another -o")
        self._check_layout(self.at_start, [])

    def find(self, *, may_be_gone: bool = True) -> list[Shard]:
        return self._finder.find(may_be_gone=may_be_gone, may_be_empty=self._settings.watch)

    def admit(self, shards: Sequence[Shard], *, deleting: bool = True) -> Admitted:
        """Refuses shards that have changed, and adds the new ones to the job."""
        folder, admitted = self.folder, []
        roster = read_roster(folder)
        new = [shard for shard in shards if shard.name not in roster]
        self._check_layout(new, list(roster))
        for shard in shards:
            paths = folder.shard(shard.name)
            status = read_status(paths)
            with suppress(OSError):  # If the shard is still to be read, that is where this fails it.
                if (status.state == "finished" or status.totals.samples_processed) and has_changed(shard, paths):
                    raise UsageError(str(ChangedError(shard)))
            admitted.append((shard, status))
        if new and folder.manifest.exists():
            folder.stats.unlink(missing_ok=True)  # It says that the job is complete.
        enrol(folder, {shard.name: shard.size for shard in new})
        for shard, status in admitted:
            is_clean = status.state == "finished" and not status.totals.rows_failed
            if deleting and self._settings.delete_input and is_clean:  # Its worker may have died before it could.
                delete_input(shard, folder.shard(shard.name))
        return admitted

    def admit_what_can_be(self, shards: Sequence[Shard]) -> Admitted:
        """For a worker that is watching, which one bad file must not stop."""
        try:
            return self.admit(shards)
        except UsageError as error:
            if len(shards) > 1:
                half = len(shards) // 2
                return self.admit_what_can_be(shards[:half]) + self.admit_what_can_be(shards[half:])
            log.warning("Not taken: %s", error)
            self._refused.add(shards[0].name)
            return []

    def completeness(self) -> dict[str, bool]:
        """Of each shard in the input or the job: whether it has results, and from the input as it is now."""
        present = {shard.name: shard for shard in self.at_start}
        complete = {}
        for name in sorted({*present, *read_roster(self.folder)}, key=natural_order):
            paths = self.folder.shard(name)
            is_finished = read_status(paths).state == "finished"
            complete[name] = is_finished and not (name in present and has_changed(present[name], paths))
        return complete

    def check_nothing_was_refused(self) -> None:
        if self._refused:
            raise UsageError(f"these shards were not taken as they now are: {some_of(sorted(self._refused))}")

    def _check_layout(self, shards: Sequence[Shard], enrolled: Sequence[str]) -> None:
        if not shards:
            return
        folder = self.folder
        own = [folder.results.resolve(), folder.shard_states.parent.resolve(), folder.event_log("").parent.resolve()]
        homes = {parent: parent.resolve() for parent in {shard.path.parent for shard in shards}}
        writers = {folder.shard(name).result(".jsonl"): name for name in enrolled}
        for shard in shards:
            real = shard.path.resolve() if shard.path.is_symlink() else homes[shard.path.parent]
            if any(map(real.is_relative_to, own)):
                raise UsageError(f"{shard.path} is in a folder that this very job writes: use another -o")
            paths = folder.shard(shard.name)
            if (other := writers.setdefault(result := paths.result(".jsonl"), shard.name)) != shard.name:
                raise UsageError(f"{other} and {shard.name} would both be written to {result}: rename one")
            if not paths.status.exists() and (theirs := next(filter(Path.exists, paths.possible_outputs()), None)):
                if paths.status.exists():  # A worker has come and gone meanwhile.
                    continue
                raise UsageError(f"{theirs} was not written by this job, and would be replaced: use another -o")


def find_shards(inputs: Sequence[str]) -> list[Shard]:
    """For a command that reads INPUT without a job."""
    if not (shards := (finder := _finder(inputs)).find()):
        raise finder.nothing_found()
    return shards


def _finder(inputs: Sequence[str]) -> ShardFinder:
    return ShardFinder(inputs, is_output=lambda path: JobFolder(path).exists())


def _default_output(inputs: Sequence[str]) -> Path:
    path = Path(inputs[0]).expanduser()
    if len(inputs) > 1 and Path(whole := " ".join(inputs)).exists():
        raise UsageError(f"a path with spaces needs quotes: {shlex.quote(whole)}")
    if len(inputs) > 1 or (glob.has_magic(inputs[0]) and not path.exists()):
        raise UsageError("with several inputs or a pattern, name the job folder with -o")
    path = path.resolve() if path.name in ("", "..") else path
    return path.with_name(path.name + ".out")
