"""A 1 MiB tarball in 64 KiB chunks over four connections, from a server that misbehaves."""

import gzip
import hashlib
import logging
import random
import ssl
import threading
import time

import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.archives import MODEL_TAR, model_files, tar
from tests.file_server import answer, serving
from triton_shard.errors import WeightsError
from triton_shard.weights.download import Downloader
from triton_shard.weights.fetch import fetch_files
from triton_shard.weights.meter import Meter
from triton_shard.weights.options import DownloadOptions
from triton_shard.weights.transfer import Transfer

CHUNK = 2**16
CHUNKS = -(-len(MODEL_TAR) // CHUNK)
OTHER_TAR = tar(*model_files(weights=random.Random(1).randbytes(2**20)))


def options(**given):
    return DownloadOptions(**{"concurrency": 4, "chunk_size": CHUNK, "first_backoff": 0.001} | given)


def download(url, verified=False, **given):
    with Downloader(options(**given), Meter()) as downloader, Transfer(downloader, url, verified=verified) as transfer:
        return b"".join(map(bytes, transfer.chunks))


def once_at(start, **changes):
    return lambda request, reply: request.start == start and not request.repeat and vars(reply).update(changes)


def test_chunks_are_fetched_at_once_and_each_only_once(files):
    together = threading.Barrier(3, timeout=30)
    files.fault = lambda request, reply: 1 <= request.number <= 3 and together.wait()
    assert download(files.url) == MODEL_TAR
    assert sorted(request.start for request in files.requests) == list(range(0, len(MODEL_TAR), CHUNK))


def test_one_connection_carries_many_chunks(files):
    assert download(files.url, concurrency=1) == MODEL_TAR
    assert len(files.requests) == CHUNKS and len({request.port for request in files.requests[1:]}) == 1


def test_connections_grow_while_the_reader_waits_up_to_the_limit(files):
    release = threading.Event()
    files.fault = lambda request, reply: request.number and release.wait(30)
    seen = []

    def count_then_release():
        while len(files.requests) < 11:
            time.sleep(0.01)
        time.sleep(0.2)
        seen.append(len(files.requests))
        release.set()

    threading.Thread(target=count_then_release, daemon=True).start()
    assert download(files.url, concurrency=10) == MODEL_TAR
    assert seen == [11]  # The first chunk, and a full window after it.


@settings(max_examples=40)
@given(st.integers(0, 5000), st.integers(100, 2000), st.booleans(), st.lists(st.integers(0, 2000), max_size=3))
def test_any_size_arrives_intact_through_cut_connections(size, chunk_size, ranges, cuts):
    with serving(MODEL_TAR[2048 : 2048 + size]) as files:
        files.ranges = ranges
        files.fault = lambda request, reply: cuts and setattr(reply, "cut", cuts.pop())
        assert download(files.url, chunk_size=chunk_size, concurrency=1) == files.body


@pytest.mark.parametrize("headers", [{}, {"Accept-Ranges": "bytes"}, {"Content-Length": None, "ETag": None}])
def test_a_server_without_ranges_gets_one_stream(files, headers):
    files.ranges = False
    files.fault = lambda request, reply: reply.headers.update(headers)
    assert download(files.url) == MODEL_TAR
    assert len(files.requests) == 1


def test_a_server_that_gives_up_on_ranges_or_shortens_them(files):
    def shorten(request, reply):
        files.ranges = request.number < 12
        if reply.status == 206:
            reply.body = reply.body[:40_000]
            reply.headers["Content-Range"] = f"bytes {request.start}-{request.start + 39_999}/{len(files.body)}"

    files.fault = shorten
    assert download(files.url) == MODEL_TAR


def test_a_wrong_range_is_never_used(files):
    def shift(request, reply):
        if request.start == CHUNK:
            reply.body, reply.headers["Content-Range"] = files.body[:CHUNK], f"bytes 0-{CHUNK - 1}/{len(files.body)}"

    files.fault = shift
    with pytest.raises(WeightsError, match="another range"):
        download(files.url)


@pytest.mark.parametrize("credentials", ["header", "password"])
def test_a_redirect_stays_parallel_and_gets_no_credentials(files, credentials):
    with serving(b"") as front:
        front.fault = lambda request, reply: answer(reply, 302, Location=files.url + "?sig=SECRET")
        if credentials == "header":
            assert download(front.url, headers=(("Authorization", "Bearer t"), ("X-Key", "k"))) == MODEL_TAR
        else:
            assert download(front.url.replace("//", "//user:password@")) == MODEL_TAR
    assert [bool(request.headers["Authorization"]) for request in front.requests] == [True]
    assert len(files.requests) == CHUNKS
    assert not any(request.headers["Authorization"] or request.headers["X-Key"] for request in files.requests)


def test_a_redirect_loop_ends(files):
    files.fault = lambda request, reply: answer(reply, 302, Location=files.url)
    with pytest.raises(WeightsError, match="redirects more than"):
        download(files.url)


@pytest.mark.parametrize("renewed", [True, False])
def test_an_expired_signature_is_renewed_or_fails_without_showing_it(files, renewed, caplog):
    caplog.set_level(logging.INFO)
    with serving(b"") as front:
        front.fault = lambda request, reply: answer(
            reply, 302, Location=f"{files.url}?sig=SECRET{renewed and request.number > 0}"
        )
        files.fault = lambda request, reply: request.number >= 5 and "False" in request.path and answer(reply, 403)
        if renewed:
            assert download(front.url) == MODEL_TAR
            assert [request.status for request in files.requests].count(206) == CHUNKS
        else:
            with pytest.raises(WeightsError, match="403") as failure:
                download(front.url.replace("//", "//user:SECRET@") + "?token=SECRET")
            assert "SECRET" not in str(failure.value)
    assert "model.tar" in caplog.text and "SECRET" not in caplog.text


def test_a_short_body_goes_on_from_its_missing_byte(files):
    files.fault = once_at(CHUNK, cut=1000)
    assert download(files.url) == MODEL_TAR
    assert CHUNK + 1000 in [request.start for request in files.requests]


def test_a_body_that_is_always_short_fails_after_its_retries(files, tmp_path):
    files.fault = lambda request, reply: request.start // CHUNK == 2 and setattr(reply, "cut", 1000)
    with pytest.raises(WeightsError, match="tried 4 times"):
        fetch_files({tmp_path / "model.tar": files.url}, options(retries=3), sha256=None, force=False)
    assert [request.start // CHUNK for request in files.requests].count(2) == 4
    assert not (tmp_path / "model.tar").exists()


@pytest.mark.parametrize("fault", [{"stall": 0}, {"stall": 1000}, {"drip": 0.05}], ids=str)
def test_a_stalled_connection_is_replaced(files, fault):
    files.fault = once_at(5 * CHUNK, **fault)
    assert download(files.url, stall_timeout=0.5) == MODEL_TAR


def test_waits_back_off_and_honour_retry_after(files, monkeypatch):
    waits = []
    monkeypatch.setattr("triton_shard.weights.download.Download._sleep", lambda self, seconds: waits.append(seconds))
    date = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + 200))
    faults = [(500, None), (502, "soon"), (429, "120"), (503, date), (503, "99999")]
    files.fault = lambda request, reply: faults and answer(reply, faults[0][0], Retry_After=faults.pop(0)[1])
    assert download(files.url, first_backoff=1) == MODEL_TAR
    assert 1 <= waits[0] <= 1.5 and 2 <= waits[1] <= 3
    assert waits[2:] == [120, pytest.approx(200, abs=30), 300]


def test_a_missing_file_is_not_retried(files):
    files.fault = lambda request, reply: answer(reply, 404)
    with pytest.raises(WeightsError, match="404 Not Found"):
        download(files.url)
    assert len(files.requests) == 1


def test_a_server_that_allows_two_connections_gets_few(files):
    places = threading.Semaphore(2)

    def limit(request, reply):
        if places.acquire(blocking=False):
            time.sleep(0.02)
            places.release()
        else:
            answer(reply, 503)

    files.fault = limit
    assert download(files.url, concurrency=32, chunk_size=CHUNK // 4, retries=2) == MODEL_TAR
    assert len(files.requests) < 2 * 4 * CHUNKS


def test_no_content_encoding_is_asked_for(files):
    def compress(request, reply):
        if request.headers["Accept-Encoding"] != "identity":
            reply.body, reply.headers["Content-Encoding"] = gzip.compress(reply.body), "gzip"

    files.fault = compress
    assert download(files.url) == MODEL_TAR


@pytest.mark.parametrize("mark", ["ETag", "Last-Modified"])
def test_a_file_that_changes_midway_is_never_mixed(files, mark):
    def swap(request, reply):
        reply.headers[mark] = reply.headers.pop("ETag")
        if request.number == 2:
            files.body, files.etag = OTHER_TAR, '"v2"'

    files.fault = swap
    with pytest.raises(WeightsError, match="the file changed"):
        download(files.url)


def test_a_file_with_no_version_is_split_only_under_a_digest_and_never_mixed(files):
    files.etag = None
    assert download(files.url, verified=True) == MODEL_TAR
    assert len(files.requests) == CHUNKS

    def cut_then_swap(request, reply):
        if request.start is None and not request.repeat:
            reply.cut, files.body = 300_000, OTHER_TAR

    files.fault = cut_then_swap
    with pytest.raises(WeightsError, match="the file changed"):
        download(files.url)


def test_a_proxy_is_used_unless_excluded(files, monkeypatch):
    with serving(OTHER_TAR) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.rpartition("/")[0])
        monkeypatch.setenv("no_proxy", "")
        assert download(files.url) == OTHER_TAR
        assert proxy.requests[0].path == files.url
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert download(files.url) == MODEL_TAR


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_tls_needs_a_trusted_authority_and_survives_faults(variable, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(MODEL_TAR * 4, tls=context) as files:
        with pytest.raises(WeightsError, match=r"CERTIFICATE_VERIFY_FAILED.*SSL_CERT_FILE"):
            download(files.url)
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
        cut, stall = once_at(0, cut=500_000), once_at(2**20, stall=20_000)
        files.fault = lambda request, reply: (cut(request, reply), stall(request, reply))
        digest = hashlib.sha256(download(files.url, chunk_size=2**20, stall_timeout=0.5))
    assert digest.digest() == hashlib.sha256(files.body).digest()
