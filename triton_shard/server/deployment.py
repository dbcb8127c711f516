"""What serves a model on this host."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from triton_shard.errors import UsageError
from triton_shard.messages import ModelIdentity
from triton_shard.server.gpus import Gpu

# Writes a repository into a folder of the replica's own, or leaves that empty. Returns the one to serve.
LayOut = Callable[[Path], Path]


@dataclass(frozen=True)
class Deployment:
    identity: ModelIdentity
    backends: frozenset[str]  # Triton's.
    replicas: list[tuple[Gpu, ...]]
    ranks: int  # Of each replica, under mpirun.
    prepare: Callable[[], LayOut]  # The slow work that all replicas share, such as a conversion.
    model_name: str | None = None  # Where it is known which of Triton's models generates.
    models_of_later_ranks: tuple[str, ...] = ()  # If they are not to load all.
    is_as_given: bool = False  # A repository of the user's, whose configs Triton may have to complete.
    tokenizer: str | None = None  # For a model that announces none, as `--tokenizer` would name it.
    max_model_len: int | None = None
    note: str = ""

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for replica in self.replicas for gpu in replica]

    def describe(self) -> str:
        identity, count, each = self.identity, len(self.replicas), len(self.replicas[0])
        how = "as it stands" if self.is_as_given else f"on the {identity.engine} engine"
        devices = f"{each} x {self.gpus[0].name}" if each else "the CPU"
        where = f"{count} replicas, each on {devices}" if count > 1 else f"on {devices}"
        parts = [f"{identity.model} {how}", identity.dtype and f"in {identity.dtype}", where]
        return f"{', '.join(filter(None, parts))}{f', as {self.ranks} ranks' * (self.ranks > 1)}. {self.note}".strip()


def template_folder(name: str) -> Path:
    package = Path(__file__).parent.parent
    # Inside the package once installed, and beside it in a checkout.
    return next(path for root in (package, package.parent) if (path := root / "model_repository" / name).is_dir())


def engine_arguments(arguments: tuple[str, ...]) -> dict[str, str]:
    if malformed := [argument for argument in arguments if "=" not in argument]:
        raise UsageError(f"--engine-arg {malformed[0]!r} is not KEY=VALUE")
    return {name: value for name, _, value in (argument.partition("=") for argument in arguments)}
