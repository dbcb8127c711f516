"""job.json: what a job's results depend on. A later run adopts it, and is refused if it asks for something else."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec

from triton_shard.errors import UsageError
from triton_shard.files import write_atomically
from triton_shard.job.folder import JobFolder
from triton_shard.job.leases import locked
from triton_shard.messages import ModelIdentity
from triton_shard.settings import Settings, TaskName, flag_name
from triton_shard.weights.sources import pinned_name

FORMAT_VERSION = 1
_LENGTH_SETTINGS = ("max_tokens", "max_model_len")


class Raised(msgspec.Struct, frozen=True):
    setting: str
    was: int | None
    now: int


class Manifest(msgspec.Struct, frozen=True):
    format_version: int
    task: TaskName
    model: ModelIdentity  # For `tokenize`, the tokenizer and the tokens' type.
    settings: dict[str, Any]
    defaulted: tuple[str, ...] = ()  # Settings that were not asked for, so that an OpenAI row uses OpenAI's default.
    raised: tuple[Raised, ...] = ()  # By retries. Rows that were not retried keep their results.


class _Versioned(msgspec.Struct):
    format_version: int


def read_manifest(folder: JobFolder) -> Manifest | None:
    try:
        content = folder.manifest.read_bytes()
        if msgspec.json.decode(content, type=_Versioned).format_version > FORMAT_VERSION:
            raise UsageError(f"{folder.root} was written by a newer triton-shard: upgrade to go on with it")
        return msgspec.json.decode(content, type=Manifest)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise UsageError(f"{folder.manifest} is not a triton-shard job: {error}") from error


def establish_manifest(folder: JobFolder, model: ModelIdentity, settings: Settings) -> None:
    """Of workers that begin a job together, the first decides."""
    values = _affecting_results(settings)
    defaulted = tuple(name for name in ("max_tokens", "temperature") if name in values and name not in settings.given)
    with locked(folder.manifest_lock):
        if not folder.manifest.exists():
            write_manifest(folder, Manifest(FORMAT_VERSION, settings.task, model, values, defaulted))


def write_manifest(folder: JobFolder, manifest: Manifest) -> None:
    write_atomically(folder.manifest, [msgspec.json.format(msgspec.json.encode(manifest)), b"\n"])


def raise_lengths(manifest: Manifest, settings: Settings) -> Manifest:
    """Any value from the job's first one up is allowed, so that one which proves too high can be taken back."""
    for name in _LENGTH_SETTINGS:
        was, now = manifest.settings[name], _affecting_results(settings)[name]
        if name not in settings.given or now in (was, None):
            continue
        first = next((each.was for each in manifest.raised if each.setting == name), was)
        if now < (first or 0):
            raise UsageError(f"a retry may raise {flag_name(name)} from {first}, but not lower it to {now}")
        raised = (*manifest.raised, Raised(name, was, now))
        defaulted = tuple(each for each in manifest.defaulted if each != name)
        values = manifest.settings | {name: now}
        manifest = msgspec.structs.replace(manifest, settings=values, defaulted=defaulted, raised=raised)
    return manifest


def settle_settings(folder: JobFolder, manifest: Manifest | None, settings: Settings) -> Settings:
    """Fill in what the user left open: from the job if it exists, else with a new seed."""
    if manifest is None:
        return Settings.of(settings.task, **{"seed": secrets.randbits(32), **settings.given})
    if manifest.task != settings.task:
        raise UsageError(f"{folder.root} holds a {manifest.task} job: use another -o")
    adopted = dict(manifest.settings)
    model = manifest.model
    if manifest.task == "tokenize":
        adopted["tokenizer"] = model.model
    elif not settings.remote.url and model.engine:
        adopted |= {"model": pinned_name(model.model, model.revision), "engine": model.engine}
        adopted |= {"dtype": model.dtype} if model.dtype else {}
    # To name the job's model again, or to leave a choice on auto, is to accept what the job has pinned.
    unpinned = {"model": model.model, "engine": "auto", "dtype": "auto"}
    chosen = {name: value for name, value in settings.given.items() if name not in unpinned or value != unpinned[name]}
    settings = Settings.of(settings.task, **adopted | chosen)
    _refuse_changes(folder, manifest.settings, _affecting_results(settings))
    given = {name: value for name, value in settings.given.items() if name not in manifest.defaulted}
    return dataclasses.replace(settings, given=given)


def check_model(folder: JobFolder, manifest: Manifest, model: ModelIdentity) -> None:
    def compared(identity: ModelIdentity) -> dict[str, Any]:
        # The same revision under another name, such as a moved folder, is the same model.
        same = identity.revision and model.revision == manifest.model.revision
        name = None if same else "@".join(filter(None, (identity.model, identity.revision)))
        if manifest.task == "tokenize":
            return {"tokenizer": name, "token_type": identity.dtype, "separator": identity.separator_id}
        return {"model": name, "engine": identity.engine, "dtype": identity.dtype}

    _refuse_changes(folder, compared(manifest.model), compared(model))


def _affecting_results(settings: Settings) -> dict[str, Any]:
    values = msgspec.structs.asdict(settings.inputs)
    if settings.task == "tokenize":
        return values | msgspec.structs.asdict(settings.tokens)
    for group in (settings.prompt, settings.sampling, settings.output):
        values |= msgspec.structs.asdict(group)
    values["max_model_len"] = settings.server.max_model_len
    # The order of stops, choices and fields means nothing.
    return {name: sorted(set(value)) if isinstance(value, tuple) else value for name, value in values.items()}


def _refuse_changes(folder: JobFolder, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{flag_name(name)} was {was!r}, and is now {now[name]!r}" for name, was in before.items() if now[name] != was
    ]
    if changes:
        raise UsageError(
            f"{folder.root} holds a job with other settings: {'; '.join(changes)}. "
            "Leave these out to go on with that job, or start afresh with --overwrite or another -o."
            + " --retry-length may raise a length."
            * any(now[name] != before[name] for name in _LENGTH_SETTINGS if name in before)
        )
