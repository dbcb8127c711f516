"""Every setting, declared once. Flags, `TRITON_SHARD_*` variables and the TOML file all derive from these structs."""

import codecs
import difflib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from triton_shard.errors import ErrorCode, RowError, UsageError
from triton_shard.text.constraints import check_schema

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_SAMPLES = 4096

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
    engine: Annotated[
        str, Meta(description="auto, openvino, vllm, transformers, or MODULE:CLASS for an engine of your own.")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32", "int8"],
        Meta(description="auto is 16 bits where the device has them, else float32. int8 is OpenVINO's, for weights."),
    ] = "auto"
    gpus: Annotated[
        Annotated[int, Meta(ge=0, lt=2**31)] | None,
        Meta(description="GPUs to use; 0 is the CPU. With --url, how many the servers have. [default: all visible]"),
    ] = None
    tp: Annotated[
        Count | None, Meta(description="Devices that share each copy of the model. [default: the fewest that fit it]")
    ] = None
    max_model_len: Annotated[
        Count | None, Meta(description="Limit on a prompt plus its output, in tokens. [default: the model's context]")
    ] = None
    kv_cache_tokens: Annotated[
        Count | None, Meta(description="Size of the KV cache. [default: what fits the GPU, or 4 GiB on a CPU]")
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

    url: Annotated[
        tuple[str, ...], Meta(description="Its gRPC HOST:PORT, or grpcs://HOST:PORT for TLS. Repeatable.")
    ] = ()
    bearer_token: Annotated[
        str | None, Meta(description="Sent with each call. Prefer the variable TRITON_SHARD_BEARER_TOKEN.")
    ] = None
    tls_ca: Annotated[str | None, Meta(description="A PEM file of the certificates to trust.")] = None
    triton_model: Annotated[str | None, Meta(description="The Triton model to call, if it has several.")] = None
    tokenizer: Annotated[
        str | None, Meta(description="Hugging Face name, folder or file. A server of ours announces its own.")
    ] = None

    def __post_init__(self) -> None:
        urls = (url.strip() for each in self.url for url in each.split(","))  # A variable holds them with commas.
        msgspec.structs.force_setattr(self, "url", tuple(dict.fromkeys(filter(None, urls))))
        if self.bearer_token is not None:
            msgspec.structs.force_setattr(self, "bearer_token", self.bearer_token.strip())
            if not re.fullmatch("[!-~]+", self.bearer_token):
                raise ValueError("bearer_token must be printable ASCII with no spaces")


class InputSettings(Group, frozen=True):
    """Input"""

    field: Annotated[str | None, Meta(description="The field with a row's text. [default: prompt, messages, text]")] = (
        None
    )
    encoding: Annotated[str, Meta(description="Of text files.")] = "utf-8"
    delimiter: Annotated[
        str | None, Meta(description="Of a CSV: one character, or `tab`. [default: from its header]")
    ] = None
    header_row: Annotated[Count | None, Meta(description="The line of a CSV's header, from 1. [default: found]")] = None

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise ValueError(f"encoding cannot be {self.encoding!r}: Python knows no such text encoding") from error
        msgspec.structs.force_setattr(self, "encoding", codecs.lookup(self.encoding).name.removesuffix("-sig"))
        if self.delimiter in ("tab", "\\t"):
            msgspec.structs.force_setattr(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"delimiter cannot be {self.delimiter!r}: give one character, or `tab`")


class PromptSettings(Group, frozen=True):
    """Prompt"""

    chat: Annotated[bool, Meta(description="Send a plain prompt as a user's message, through the chat template.")] = (
        False
    )
    system: Annotated[str | None, Meta(description="System message for chats that have none. Implies --chat.")] = None
    template: Annotated[
        str | None,
        Meta(description="Jinja over a row's fields, such as 'Translate: {{ text }}', or @FILE. Implies --chat."),
    ] = None
    raw: Annotated[bool, Meta(description="Complete the template as it is, with no chat template.")] = False
    truncate: Annotated[
        Literal["start", "end"] | None, Meta(description="The side to cut from a text that leaves its output no room.")
    ] = None

    def __post_init__(self) -> None:
        if self.raw and (self.chat or self.system is not None):
            raise ValueError("--raw cannot go with --chat or --system")


class Sampling(Group, frozen=True):
    """Sampling"""

    max_tokens: Annotated[Count, Meta(description="Most tokens to generate.")] = 256
    min_tokens: Annotated[int, Meta(ge=0, description="Tokens to generate before EOS is allowed.")] = 0
    temperature: Annotated[float, Meta(ge=0, le=100, description="0 is greedy.")] = 0
    top_p: Annotated[float, Meta(gt=0, le=1, description="Sample within this much probability.")] = 1
    top_k: Annotated[int, Meta(ge=-1, lt=2**31, description="Sample among this many tokens; 0 or -1 is all.")] = 0
    min_p: Annotated[
        float, Meta(ge=0, lt=1, description="Sample among tokens with this share of the top one's odds.")
    ] = 0
    presence_penalty: Annotated[float, Meta(ge=-100, le=100, description="Taken off tokens that the output has.")] = 0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2, description="Taken off for each time that it has them.")] = 0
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
    n: Annotated[int, Meta(ge=1, le=MOST_SAMPLES, description="Samples for each row.")] = 1
    logprobs: Annotated[bool, Meta(description="Give each output token's log-probability.")] = False
    json_schema: Annotated[dict[str, Any] | None, Meta(description="Make the output JSON of the schema in FILE.")] = (
        None
    )
    choice: Annotated[
        tuple[Annotated[str, Meta(min_length=1, max_length=4096)], ...],
        Meta(max_length=4096, description="Make the output one of these texts. Repeatable."),
    ] = ()

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5  # As in vLLM: dividing logits by less overflows.

    @property
    def is_constrained(self) -> bool:
        return bool(self.choice) or self.json_schema is not None

    def __post_init__(self) -> None:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.is_constrained and (self.stop or self.stop_token_ids or self.ignore_eos or self.min_tokens):
            raise ValueError(
                "choice and json_schema decide where the text ends: they exclude stops, ignore_eos and min_tokens"
            )
        if self.choice and self.json_schema is not None:
            raise ValueError("choice and json_schema exclude each other")
        "".join(self.stop + self.choice).encode()  # Refuses half of a surrogate pair, which no wire can carry.
        if self.json_schema is not None:
            msgspec.json.encode(self.json_schema)
            check_schema(self.json_schema)

    def refuse(self, unsupported: Collection[str]) -> None:
        """Raises `RowError` for what would not be honoured, or could only repeat itself."""
        if self.n > 1 and self.temperature == 0:
            raise RowError(ErrorCode.INVALID_PARAMETER, f"n is {self.n}, but at temperature 0 all samples are the same")
        for name in unsupported:
            if getattr(self, name) != self.__struct_defaults__[self.__struct_fields__.index(name)]:
                raise RowError(ErrorCode.INVALID_PARAMETER, f"{name} is not supported by this server's engine")

    def overridden(self, parameters: object) -> "Sampling":
        """Apply the `sampling_params` of a row or request. A null leaves its setting as it is."""
        if not isinstance(parameters, dict):
            raise RowError(ErrorCode.INVALID_PARAMETER, "the sampling parameters must be a JSON object")
        given = {name: value for name, value in parameters.items() if value is not None}
        if "choice" in given or "json_schema" in given:  # A row's constraint replaces the job's, of either kind.
            given = {"choice": (), "json_schema": None} | given
        try:
            if isinstance(given.get("json_schema"), str):  # As a table holds it.
                given["json_schema"] = parse_schema(given["json_schema"], "json_schema")
            return _convert(Sampling, msgspec.structs.asdict(self) | given)
        except UsageError as error:
            raise RowError(ErrorCode.INVALID_PARAMETER, str(error)) from error


class OutputSettings(Group, frozen=True):
    """Results"""

    keep_fields: Annotated[
        tuple[str, ...],
        Meta(description="The fields that a result's `input` repeats, as a,b. '' is none. [default: all]"),
    ] = ()
    compress: Annotated[bool, Meta(description="Write the results as .jsonl.zst.")] = False


class TokenSettings(Group, frozen=True):
    """Tokens"""

    separator: Annotated[
        str | None,
        Meta(description="The token, or its id, after each document. [default: <sep> if there is one, else EOS]"),
    ] = None
    token_type: Annotated[Literal["auto", "uint16", "uint32"], Meta(description="auto is uint16 if the ids fit.")] = (
        "auto"
    )


class JobSettings(Group, frozen=True):
    """Job"""

    limit: Annotated[
        Count | None, Meta(description="Do only the first rows, as a trial that a full run continues.")
    ] = None
    concurrency: Annotated[
        Count | None, Meta(description="Most requests in flight at each replica. [default: follows the engine]")
    ] = None
    order: Annotated[
        Literal["prefix", "file"], Meta(description="prefix sends rows that start alike together. Results keep theirs.")
    ] = "prefix"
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

    @property
    def steps(self) -> list[str]:
        """The flags that were given."""
        return [flag_name(name) for name, asked in msgspec.structs.asdict(self).items() if asked]


class ClusterSettings(Group, frozen=True):
    """Slurm"""

    workers: Annotated[int, Meta(ge=1, le=100_000, description="Tasks to have in the queue.")] = 1
    partition: Annotated[str | None, Meta(description="[default: the cluster's]")] = None
    account: Annotated[str | None, Meta(description="[default: yours]")] = None
    qos: Annotated[str | None, Meta(description="[default: the account's]")] = None
    time: Annotated[
        str | int | None, Meta(description="Of each attempt: MINUTES, H:M:S or DAYS-HOURS. [default: the partition's]")
    ] = None
    cpus: Annotated[Count | None, Meta(description="Of each task. [default: 8 for each GPU, else 4]")] = None
    memory: Annotated[str | None, Meta(description="Of each task. [default: 64G for each GPU, else 16G]")] = None
    constraint: Annotated[str | None, Meta(description="Features that a node must have.")] = None
    exclusive: Annotated[bool, Meta(description="Take whole nodes, with all their CPUs and memory.")] = False
    max_running: Annotated[Count | None, Meta(description="Most tasks that run at once.")] = None
    setup: Annotated[tuple[str, ...], Meta(description="A shell line to run before the worker. Repeatable.")] = ()
    sbatch: Annotated[tuple[str, ...], Meta(description="OPTION[=VALUE] for sbatch. Repeatable.")] = ()
    python: Annotated[
        str | None, Meta(description="The workers' Python. [default: this one, or python3 in a container]")
    ] = None
    container: Annotated[str | None, Meta(description="An Apptainer .sif file, or an image for Pyxis.")] = None
    prefetch: Annotated[
        bool, Meta(description="Download the weights first, into --weights-dir or else your home's cache.")
    ] = False
    max_requeues: Annotated[int, Meta(ge=0, description="Of a task, in a row, that saves nothing.")] = 5
    max_replacements: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="Lost tasks that --wait replaces. [default: --workers, or 3]"),
    ] = None
    max_array_size: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="Most tasks in an array. [default: asks the cluster]")
    ] = None


GROUPS: tuple[type[Group], ...] = (
    ServerSettings,
    RemoteSettings,
    InputSettings,
    PromptSettings,
    Sampling,
    OutputSettings,
    TokenSettings,
    JobSettings,
    RedoSettings,
    ClusterSettings,
)
NAMES = [name for group in GROUPS for name in group.__struct_fields__]
AnyGroup = TypeVar("AnyGroup", bound=Group)
TaskName = Literal["generate", "tokenize"]

_OF_SERVERS = ("limit", "concurrency", "order", "stall_timeout", "max_restarts", "retry_failed", "retry_length")
TASK_SETTINGS: dict[TaskName, list[str]] = {
    "generate": [
        name for group in GROUPS if group not in (TokenSettings, ClusterSettings) for name in group.__struct_fields__
    ],
    "tokenize": [
        "tokenizer",
        "weights_dir",
        *(
            name
            for group in (InputSettings, TokenSettings, JobSettings, RedoSettings)
            for name in group.__struct_fields__
            if name not in _OF_SERVERS
        ),
    ],
}


@dataclass(frozen=True)
class Settings:
    """All groups, checked. `given` holds what the user set, as opposed to defaults."""

    task: TaskName
    given: Mapping[str, Any]
    server: ServerSettings
    remote: RemoteSettings
    inputs: InputSettings
    prompt: PromptSettings
    sampling: Sampling
    output: OutputSettings
    tokens: TokenSettings
    job: JobSettings
    redo: RedoSettings
    cluster: ClusterSettings

    def __post_init__(self) -> None:
        if self.inputs.field and self.prompt.template is not None:
            raise UsageError("--field and --template exclude each other: name the field in the template")
        if self.job.limit and self.job.watch:
            raise UsageError("--limit and --watch exclude each other")

    @classmethod
    def of(cls, task: TaskName = "generate", **given: Any) -> "Settings":
        refuse_unknown(given, NAMES)
        parts = ({name: given[name] for name in group.__struct_fields__ if name in given} for group in GROUPS)
        groups: list[Any] = list(map(_convert, GROUPS, parts))
        return cls(task, given, *groups)


def parse_schema(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not JSON: {error}") from error


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_unknown(values: Mapping[str, Any], known: list[str]) -> None:
    for name in values:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]!r}?" if close else f"the known ones are {', '.join(known)}"
            raise UsageError(f"unknown setting {name!r}: {hint}")


def _convert(group: type[AnyGroup], values: dict[str, Any]) -> AnyGroup:
    refuse_unknown(values, list(group.__struct_fields__))
    for name, default in zip(group.__struct_fields__, group.__struct_defaults__, strict=True):
        if default == () and isinstance(values.get(name), str):
            values[name] = (values[name],)
    try:
        # Not strict: variables are text, and NVIDIA's sample client sends its numbers as strings.
        return msgspec.convert(values, group, strict=False)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        if found := re.fullmatch(r"(.*) - at `\$\.(\w+).*`", str(error)):
            raise UsageError(f"{found[2]} cannot be {values[found[2]]!r:.80}: {found[1]}") from error
        raise UsageError(str(error)) from error
