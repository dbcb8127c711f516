"""The task of `tokenize`: each shard's documents as one file of token ids."""

import logging
from array import array
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from triton_shard.driver.backlog import Backlog
from triton_shard.driver.job_identity import JobIdentity
from triton_shard.driver.open_shard import PendingRow
from triton_shard.driver.row_failures import RowFailures
from triton_shard.errors import ErrorCode, RowError, UsageError
from triton_shard.job.claims import Claim
from triton_shard.job.events import WorkerLog
from triton_shard.job.result import Totals
from triton_shard.job.sinks import TokenSink
from triton_shard.messages import ModelIdentity
from triton_shard.settings import Settings
from triton_shard.shards.row import Row, find_field, quoted
from triton_shard.shards.source import encoded_size
from triton_shard.text.documents import DocumentEncoder
from triton_shard.weights.cache import WeightsCache
from triton_shard.weights.sources import resolve_tokenizer, source_name

log = logging.getLogger(__name__)

_BATCH_ROWS = 4096
_BATCH_BYTES = 2**20
_BATCHES_AT_ONCE = 2  # One is being tokenized while the other's results are gathered.

_Batch = tuple[list[PendingRow], list[str | RowError], Future[tuple["array[int]", list[int]]]]


class TokenizeTask:
    has_unfinished_rows = False

    def __init__(self, job: JobIdentity, worker_log: WorkerLog) -> None:
        self._job = job
        self._log = worker_log
        self._encoder: DocumentEncoder | None = None

    def identify(self, settings: Settings) -> ModelIdentity:
        if not (name := settings.remote.tokenizer):
            raise UsageError("give --tokenizer: a tokenizer file, a folder or a Hugging Face name")
        path = resolve_tokenizer(name, WeightsCache(settings.server.weights_dir))
        self._encoder = encoder = DocumentEncoder(path, settings.tokens.separator, settings.tokens.token_type)
        return ModelIdentity(source_name(name), f"sha256:{encoder.digest}", None, encoder.token_type, encoder.separator)

    def open_sink(self, claim: Claim) -> TokenSink:
        return TokenSink(claim)

    def begin(self, backlog: Backlog, earlier: Totals) -> None:
        self._backlog = backlog
        self._failures = RowFailures(earlier)

    def work(self) -> None:
        if not self._log.was_ever_ready:
            self._log.loading()
            identity = self.identify(self._job.settings)
            self._backlog.check_lease()
            self._job.establish(identity)
            log.info("Writing %s tokens, with the id %d after each document.", identity.dtype, identity.separator_id)
        self._backlog.allow_publishing()
        self._log.ready(num_gpus=0)
        assert self._encoder
        running: deque[_Batch] = deque()
        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
            while rows := self._next_rows():
                texts = [self._text(pending.row) for pending in rows]
                documents = [text if isinstance(text, str) else "" for text in texts]
                running.append((rows, texts, pool.submit(self._encoder.encode, documents)))
                if len(running) > _BATCHES_AT_ONCE:
                    self._write(*running.popleft())
            while running:
                self._write(*running.popleft())

    def rest(self) -> None:
        pass

    def check_model(self) -> None:
        if "tokenizer" in self._job.given.given and not self._log.was_ever_ready:
            self._job.accept(self.identify(self._job.settings))

    def _next_rows(self) -> list[PendingRow]:
        """Of one shard."""
        unsent, rows, size = self._backlog.unsent, list[PendingRow](), 0
        while len(rows) < _BATCH_ROWS and size < _BATCH_BYTES:
            if not unsent:
                if (rows and rows[-1].source.is_read) or not self._backlog.read_more().result():
                    break
                continue
            if rows and unsent[0].source is not rows[0].source:
                break
            rows.append(unsent.popleft())
            size += len(rows[-1].row.json)
        return rows

    def _text(self, row: Row) -> str | RowError:
        name = self._job.settings.inputs.field or "text"
        try:
            key = None if row.error else find_field(row.fields, name)
        except RowError as error:
            return error
        if key is None:
            return row.error or RowError(
                ErrorCode.NO_PROMPT, f"the row has no `{name}`; its fields: {quoted(row.fields)}"
            )
        if (
            not isinstance(text := "" if row.fields[key] is None else row.fields[key], str)
            or encoded_size(text) is None
        ):
            return RowError(ErrorCode.INVALID_PROMPT, f"`{name}` is not valid text: {text!a:.80}")
        return text

    def _write(
        self, rows: list[PendingRow], texts: list[str | RowError], encoded: Future[tuple["array[int]", list[int]]]
    ) -> None:
        ids, lengths = encoded.result()
        failed = [(pending, text) for pending, text in zip(rows, texts, strict=True) if isinstance(text, RowError)]
        for pending, error in failed:
            self._failures.note(pending, error)
        self._failures.rows_taken += len(rows)
        source = rows[0].source
        assert isinstance(source.sink, TokenSink)
        source.sink.append(ids, lengths, len(failed), also=self._log.totals)
        self._backlog.rows_finished(source, len(rows), sum(pending.row.size for pending in rows))
        if len(failed) < len(rows):
            self._failures.note_success()
        elif self._failures.is_hopeless and not source.has_ended():
            raise self._failures.giving_up()
