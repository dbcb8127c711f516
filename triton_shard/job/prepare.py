"""Reopens or discards earlier work, before a run. The caller has the job to itself.

Each step leaves a job that resumes correctly, in case the next is never taken.
"""

import logging
import shutil
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress

import msgspec

from triton_shard.errors import UsageError, some_of
from triton_shard.job.claims import Claim
from triton_shard.job.fingerprint import has_changed
from triton_shard.job.folder import JobFolder
from triton_shard.job.journal import Journal, encode_entry
from triton_shard.job.manifest import Manifest, write_manifest
from triton_shard.job.roster import read_roster, strike_off
from triton_shard.job.saved_results import published_results
from triton_shard.job.shard_status import read_status
from triton_shard.job.survey import read_statuses
from triton_shard.shards.discovery import Shard

log = logging.getLogger(__name__)


def overwrite(folder: JobFolder) -> None:
    _discard(folder, list(read_roster(folder)), "--overwrite")
    own = [folder.stats, folder.trial, folder.manifest] if folder.manifest.exists() else []
    for path in (*folder.all_logs(), *own):
        path.unlink(missing_ok=True)


def redo_changed(folder: JobFolder, shards: Sequence[Shard]) -> None:
    changed = [shard.name for shard in shards if has_changed(shard, folder.shard(shard.name))]
    _discard(folder, changed, "--redo-changed")
    log.info("Redoing %d changed shards.", len(changed))


def drop_missing(folder: JobFolder, shards: Sequence[Shard]) -> None:
    present = {shard.name for shard in shards}
    statuses = read_statuses(folder).items()
    missing = [name for name, status in statuses if name not in present and status.state != "finished"]
    _discard(folder, missing, None)
    log.info("Dropped %d unfinished shards that are not in the input.", len(missing))


def retry(folder: JobFolder, manifest: Manifest, shards: Sequence[Shard], finish_reasons: Collection[str]) -> None:
    """Takes the results with these finish reasons out of their shards. `manifest` has the lengths to use."""
    write_manifest(folder, manifest)
    present = {shard.name for shard in shards}
    reopened, out_of_reach = 0, []
    for name, status in read_statuses(folder).items():
        counts = {"error": status.totals.rows_failed, "length": status.totals.rows_cut_by_length}
        has_some = any(counts[reason] for reason in finish_reasons)
        if name not in present:
            out_of_reach += [name] * has_some
        # An unfinished shard's journals may be ahead of its status.
        elif has_some or (status.state != "finished" and folder.shard(name).journals()):
            reopened += _reopen(folder, name, finish_reasons)
    log.info("Retrying %s rows.", f"{reopened:,}")
    if out_of_reach:
        log.warning("Rows cannot be retried without their input: %s", some_of(out_of_reach))


def _reopen(folder: JobFolder, name: str, finish_reasons: Collection[str]) -> int:
    paths = folder.shard(name)
    status = read_status(paths)
    claim = Claim.take(paths, uuid.uuid4().hex, is_alive=lambda _: False)
    if claim is None:
        raise UsageError(f"{paths.claim} cannot be taken")
    old = paths.journals()
    if status.state == "finished":
        results, before = published_results(paths), status.totals
    else:
        journal = Journal(old)
        results, before = journal.results(), journal.totals
    claim.write(
        claim.journal,
        (encode_entry(each) for each in results if not any(reason in each.outcome for reason in finish_reasons)),
    )
    for path in old:
        path.unlink()
    totals = Journal([claim.journal]).totals
    bytes_done = status.bytes_done * totals.rows_processed // max(1, before.rows_processed)
    folder.stats.unlink(missing_ok=True)
    claim.write_status(msgspec.structs.replace(status, state="pending", totals=totals, bytes_done=bytes_done))
    paths.result(status.result_suffix).unlink(missing_ok=True)
    claim.release()
    return before.rows_processed - totals.rows_processed


def _discard(folder: JobFolder, names: Sequence[str], flag: str | None) -> None:
    if flag and (last_copies := [name for name in names if folder.shard(name).input_deleted.exists()]):
        raise UsageError(
            f"{flag} would destroy results whose input --delete-input has removed: {some_of(last_copies)}. "
            "Use another -o, or another name for a new shard."
        )
    if names and folder.manifest.exists():
        folder.stats.unlink(missing_ok=True)
    trash = folder.shard_states.with_name("discarded")
    for name in names:
        paths = folder.shard(name)
        if paths.status.exists():  # Else a file at the result's path is not ours.
            for output in paths.possible_outputs():
                with suppress(FileNotFoundError, NotADirectoryError):
                    output.unlink()
        shutil.rmtree(trash, ignore_errors=True)
        with suppress(FileNotFoundError):
            paths.state.rename(trash)
        for path in (paths.result(".jsonl"), paths.offsets, paths.state):
            with suppress(OSError):
                for parent in path.parents[: name.count("/")]:
                    parent.rmdir()
    shutil.rmtree(trash, ignore_errors=True)
    strike_off(folder, set(names))
