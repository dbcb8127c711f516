"""Every setting, declared once. Flags, `TRITON_SHARD_*` variables and the TOML file all derive from these structs."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from triton_shard.errors import ErrorCode, RowError, UsageError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT_PREFIX = "TRITON_SHARD_"

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=10**7)]
Port = Annotated[int, Meta(ge=1, le=65535)]


class Group(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Settings that belong together. A group's docstring is its heading in `--help`."""


class ServerSettings(Group, frozen=True):
    """Model and server"""

    model: Annotated[
        str | None,
        Meta(description=f"Hugging Face NAME[@REVISION], a folder, a tarball or its URL. [default: {DEFAULT_MODEL}]"),
    ] = None
    engine: Annotated[str, Meta(description="auto, openvino, or MODULE:CLASS for an engine of your own.")] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"], Meta(description="auto is bfloat16 where the CPU has it, else float32.")
    ] = "auto"
    tp: Annotated[Count, Meta(description="Triton ranks to start under mpirun.")] = 1
    max_model_len: Annotated[
        Count | None, Meta(description="Limit on a prompt plus its output, in tokens. [default: the model's context]")
    ] = None
    kv_cache_tokens: Annotated[
        Count | None, Meta(description="Size of the KV cache. [default: what fits 4 GiB or a quarter of the memory]")
    ] = None
    weights_dir: Annotated[
        str | None, Meta(description="Where models are cached. [default: /weights if writable, else the user's cache]")
    ] = None
    trust_remote_code: Annotated[bool, Meta(description="Let the model run its own Python code.")] = False
    tritonserver: Annotated[
        str | None, Meta(description="The tritonserver binary. [default: that of NVIDIA's image, else the wheel's]")
    ] = None
    host: Annotated[str, Meta(description="Address to listen on. The server has no authentication.")] = "127.0.0.1"
    grpc_port: Annotated[Port | None, Meta(description="[default: a free port]")] = None
    http_port: Annotated[Port | None, Meta(description="[default: a free port]")] = None
    startup_timeout: Annotated[float, Meta(gt=0, description="Seconds to wait for the server to be ready.")] = 900
    engine_arg: Annotated[tuple[str, ...], Meta(description="KEY=VALUE for the engine. Repeatable.")] = ()
    triton_arg: Annotated[tuple[str, ...], Meta(description="An argument for tritonserver. Repeatable.")] = ()


class RemoteSettings(Group, frozen=True):
    """A server that is already running"""

    url: Annotated[str | None, Meta(description="Its gRPC HOST:PORT. No server is started.")] = None
    triton_model: Annotated[str | None, Meta(description="The Triton model to call, if it has several.")] = None
    tokenizer: Annotated[
        str | None, Meta(description="Hugging Face name or folder, for a server that announces no tokenizer.")
    ] = None


class PromptSettings(Group, frozen=True):
    """Prompt"""

    chat: Annotated[bool, Meta(description="Send a plain prompt as a user's message, through the chat template.")] = (
        False
    )
    system: Annotated[str | None, Meta(description="System message for chats that have none. Implies --chat.")] = None


class Sampling(Group, frozen=True):
    """Sampling"""

    max_tokens: Annotated[Count, Meta(description="Most tokens to generate.")] = 256
    min_tokens: Annotated[int, Meta(ge=0, description="Tokens to generate before EOS is allowed.")] = 0
    temperature: Annotated[float, Meta(ge=0, le=100, description="0 is greedy.")] = 0
    top_p: Annotated[float, Meta(gt=0, le=1, description="Sample within this much probability.")] = 1
    top_k: Annotated[int, Meta(ge=-1, lt=2**31, description="Sample among this many tokens; 0 or -1 is all.")] = 0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100, description="Above 1 discourages repeats.")] = 1
    stop: Annotated[
        tuple[Annotated[str, Meta(min_length=1, max_length=1024)], ...],
        Meta(max_length=256, description="End the text before this string. Repeatable."),
    ] = ()
    stop_token_ids: Annotated[
        tuple[Annotated[int, Meta(ge=0)], ...], Meta(description="End the text at this token. Repeatable.")
    ] = ()
    ignore_eos: Annotated[bool, Meta(description="Go on past the model's end-of-sequence tokens.")] = False
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None, Meta(description="Makes sampling repeat. [default: random]")
    ] = None

    def __post_init__(self) -> None:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        "".join(self.stop).encode()  # Refuses half of a surrogate pair, which no wire can carry.

    def overridden(self, parameters: object) -> "Sampling":
        """Apply the `sampling_params` of a row or request. A null leaves its setting as it is."""
        if not isinstance(parameters, dict):
            raise RowError(ErrorCode.INVALID_PARAMETER, "the sampling parameters must be a JSON object")
        given = {name: value for name, value in parameters.items() if value is not None}
        try:
            return _convert(Sampling, msgspec.structs.asdict(self) | given)
        except UsageError as error:
            raise RowError(ErrorCode.INVALID_PARAMETER, str(error)) from error


class JobSettings(Group, frozen=True):
    """Job"""

    field: Annotated[
        str | None, Meta(description="The field that holds a row's prompt. [default: prompt, messages or text]")
    ] = None
    concurrency: Annotated[Count, Meta(description="Most requests in flight.")] = 256
    stall_timeout: Annotated[Seconds, Meta(description="Seconds without progress before the server is restarted.")] = (
        300
    )
    max_restarts: Annotated[int, Meta(ge=0, description="Restarts in a row, with no progress, before giving up.")] = 5
    lease_seconds: Annotated[
        float, Meta(ge=1, le=86_400, description="How long this worker may be silent before others take its shards.")
    ] = 30
    no_wait: Annotated[bool, Meta(description="Leave when other workers hold all the shards that are left.")] = False
    watch: Annotated[bool, Meta(description="Keep running, and take new shards as they appear.")] = False
    settle_seconds: Annotated[Seconds, Meta(description="How long --watch wants a file unchanged.")] = 10
    delete_input: Annotated[bool, Meta(description="Delete each input file that is finished with no failed row.")] = (
        False
    )
    health_port: Annotated[Port | None, Meta(description="Serve /health and /metrics on this port.")] = None
    health_host: Annotated[str, Meta(description="Address for --health-port.")] = "127.0.0.1"


class RedoSettings(Group, frozen=True):
    """Before the run, while no other worker is running"""

    retry_failed: Annotated[bool, Meta(description="Run the failed rows again.")] = False
    retry_length: Annotated[
        bool, Meta(description="Run the rows that were cut again, as with a higher --max-tokens.")
    ] = False
    redo_changed: Annotated[bool, Meta(description="Discard the results of shards whose input has changed.")] = False
    drop_missing: Annotated[bool, Meta(description="Give up unfinished shards that are no longer in INPUT.")] = False
    overwrite: Annotated[bool, Meta(description="Discard the job's results, and start afresh.")] = False


GROUPS: tuple[type[Group], ...] = (ServerSettings, RemoteSettings, PromptSettings, Sampling, JobSettings, RedoSettings)
_NAMES = [name for group in GROUPS for name in group.__struct_fields__]
AnyGroup = TypeVar("AnyGroup", bound=Group)


@dataclass(frozen=True)
class Settings:
    """All groups, checked. `given` holds what the user set, as opposed to defaults."""

    given: Mapping[str, Any]
    server: ServerSettings
    remote: RemoteSettings
    prompt: PromptSettings
    sampling: Sampling
    job: JobSettings
    redo: RedoSettings

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        _refuse_unknown(given, _NAMES)

        def build(group: type[AnyGroup]) -> AnyGroup:
            return _convert(group, {name: given[name] for name in group.__struct_fields__ if name in given})

        return cls(
            given,
            build(ServerSettings),
            build(RemoteSettings),
            build(PromptSettings),
            build(Sampling),
            build(JobSettings),
            build(RedoSettings),
        )

    @classmethod
    def load(cls, config: Path | None = None, groups: Sequence[type[Group]] = GROUPS, **flags: Any) -> "Settings":
        """Flags win over the environment, which wins over the config file. Only `groups` are read from those two."""
        from_file = _read_config(config) if config else {}
        names = [name for group in groups for name in group.__struct_fields__]
        values = {name: os.getenv(ENVIRONMENT_PREFIX + name.upper()) or from_file.get(name) for name in names}
        return cls.of(**{name: value for name, value in values.items() if value is not None} | flags)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        values = {name.replace("-", "_"): value for name, value in table.items()}
        _refuse_unknown(values, _NAMES)
    except (OSError, ValueError, msgspec.DecodeError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from error
    return values


def _refuse_unknown(values: Mapping[str, Any], known: list[str]) -> None:
    for name in values:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]!r}?" if close else f"the known ones are {', '.join(known)}"
            raise UsageError(f"unknown setting {name!r}: {hint}")


def _convert(group: type[AnyGroup], values: dict[str, Any]) -> AnyGroup:
    _refuse_unknown(values, list(group.__struct_fields__))
    for name, default in zip(group.__struct_fields__, group.__struct_defaults__, strict=True):
        if default == () and isinstance(values.get(name), str):
            values[name] = (values[name],)
    try:
        # Not strict: variables are text, and NVIDIA's sample client sends its numbers as strings.
        return msgspec.convert(values, group, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        if found := re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error)):
            raise UsageError(f"{found[2]} cannot be {values[found[2]]!r:.80}: {found[1]}") from error
        raise UsageError(str(error)) from error
