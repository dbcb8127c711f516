"""The `batch` input: many samples in one Triton request, and one reply for each step of the engine.

Triton costs about as much for a message as for a whole short row, which is what makes this worth a format of our own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from triton_shard.engines.triton_call import TritonCall, text_tensor
from triton_shard.errors import ErrorCode, RowError
from triton_shard.messages import Batch, BatchReply, Output
from triton_shard.settings import Sampling

_decode_batch = msgspec.json.Decoder(Batch).decode
_decode_sampling = msgspec.json.Decoder(Sampling).decode


class _Session:
    """All of a session's replies go to its newest request, which stays open while it has samples."""

    def __init__(self, name: str, request: TritonCall, sessions: dict[str, "_Session"]) -> None:
        self.request = request
        self.open_samples = 0
        self.reply = BatchReply()
        self._name = name
        self._sessions = sessions

    def flush(self) -> None:
        reply, self.reply = self.reply, BatchReply()
        self.request.respond([text_tensor("batch_reply", msgspec.json.encode(reply))], final=not self.open_samples)
        if not self.open_samples:
            del self._sessions[self._name]

    def is_cancelled(self) -> bool:
        return self.request.is_cancelled()


@dataclass(slots=True)
class _Sample:
    channel: _Session
    id: int
    prompt: str | Sequence[int]
    sampling: Sampling
    stream: bool = False

    def start(self) -> None:
        self.channel.reply.started.append(self.id)

    def send(self, output: Output) -> None:
        self.channel.open_samples -= 1
        self.channel.reply.outputs.append((self.id, output))

    def fail(self, message: str) -> None:
        self.channel.open_samples -= 1
        self.channel.reply.errors.append((self.id, message.encode(errors="backslashreplace").decode()))


class Sessions:
    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}

    def unpack(self, request: TritonCall, content: bytes) -> list[_Sample]:
        try:
            batch = _decode_batch(content)
            samples = [(number, prompt, _decode_sampling(sampling)) for number, prompt, sampling in batch.samples]
            if not samples or any(sampling.n != 1 for *_, sampling in samples):
                raise ValueError("it needs at least one sample, each with an n of 1")
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            request.fail(RowError(ErrorCode.MALFORMED_ROW, f"`batch` cannot be read: {error}").to_wire())
            return []
        if session := self._sessions.get(batch.session):
            session.request.respond([], final=True)
            session.request = request
        else:
            session = self._sessions[batch.session] = _Session(batch.session, request, self._sessions)
        session.open_samples += len(samples)
        return [_Sample(session, *sample) for sample in samples]
