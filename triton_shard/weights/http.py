"""Requests for one remote file: redirects, credentials, and telling passing faults from final ones."""

import logging
import os
import re
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar

import certifi
import httpx

from triton_shard.errors import UsageError, WeightsError
from triton_shard.weights.options import DownloadOptions
from triton_shard.weights.urls import shown, without_queries

_MOST_REDIRECTS = 20
_BUSY = (429, 503)
_PASSING = (408, 425, 500, 502, 504, *range(520, 525), *_BUSY)


class Fault(Exception):
    """A request failed in a way that may pass."""

    def __init__(self, cause: str, *, busy: bool = False, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.busy = busy
        self.retry_after = retry_after


class Refused(WeightsError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def _hide_queries(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_queries(record.getMessage()), ()
    return True


# httpx logs each request's whole URL, which an application's root logger would pick up.
logging.getLogger("httpx").addFilter(_hide_queries)


class Clients:
    """An httpx client for each thread: one shared pool would scan all its connections on every request."""

    def __init__(self, options: DownloadOptions) -> None:
        self._timeout = httpx.Timeout(options.stall_timeout, connect=options.connect_timeout)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It trusts nobody until the first https URL.
        self._trusting = threading.Lock()
        self._trusts = False
        self._cookies = CookieJar()
        self._clients: dict[threading.Thread, httpx.Client] = {}

    def get(self, url: httpx.URL, headers: httpx.Headers) -> httpx.Response:
        with self._trusting:  # Reading the certificates takes as long as 100 MB on a fast link.
            if url.scheme == "https" and not self._trusts:
                _trust_authorities(self._tls)
                self._trusts = True
        if not (client := self._clients.get(threading.current_thread())):
            client = httpx.Client(verify=self._tls, timeout=self._timeout, cookies=self._cookies)
            self._clients[threading.current_thread()] = client
        return client.send(client.build_request("GET", url, headers=headers), stream=True)

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()


class RemoteFile:
    """`size` and `version` come from the first response, and every later one must agree with them."""

    def __init__(self, clients: Clients, url: str, options: DownloadOptions) -> None:
        self.name = shown(url)
        self.size: int | None = None
        self.version: str | None = None
        try:
            self._source = self._location = httpx.URL(url)
        except httpx.InvalidURL:
            raise UsageError(f"{self.name} is not a valid URL") from None
        if self._source.scheme not in ("http", "https") or not self._source.host:
            raise UsageError(f"{self.name} is not an http or https URL. For a bucket, use a pre-signed one.")
        self._clients = clients
        self._private_headers = [(name.encode(), value.encode()) for name, value in options.headers]
        self._seen = False

    def open(self, span: range | None) -> httpx.Response:
        """The response to a request for `span`: a 206 that starts there, or a 200 with the whole file."""
        with self.faults():
            location = self._location
            try:
                response = self._follow(location, span)
            except Refused:
                if location == self._source:
                    raise
                response = self._follow(self._source, span)  # A signed URL has expired: ask for a new one.
        try:
            self._check(response, span)
        except BaseException:
            response.close()
            raise
        return response

    @contextmanager
    def faults(self) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException:
            raise Fault("the connection stalled") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = without_queries(str(error)) or type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                raise self.error(f"{cause}. Name your own authority's certificate in SSL_CERT_FILE.") from None
            if isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError | httpx.ProxyError):
                raise Fault(cause) from None
            raise self.error(cause) from None

    def error(self, cause: str) -> WeightsError:
        return WeightsError(f"could not download {self.name}: {cause}")

    def changed(self) -> WeightsError:
        return self.error("the file changed on the server during the download. Run the command again.")

    def _follow(self, url: httpx.URL, span: range | None) -> httpx.Response:
        for _ in range(_MOST_REDIRECTS):
            source = self._source
            is_source = (url.scheme, url.host, url.port) == (source.scheme, source.host, source.port)
            headers = httpx.Headers(self._private_headers if is_source else None)
            headers["Accept-Encoding"] = "identity"  # Ranges and lengths would otherwise count compressed bytes.
            if span:
                headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
            with_password = url.copy_with(userinfo=source.userinfo) if is_source and source.userinfo else url
            response = self._clients.get(with_password, headers)
            status = response.status_code
            if status in (200, 206):
                self._location = url
                return response
            response.close()
            if not response.next_request:
                cause = f"{url.host} answered {status} {httpx.codes.get_reason_phrase(status)}"
                if status in _PASSING:
                    raise Fault(cause, busy=status in _BUSY, retry_after=_retry_after(response))
                hint = ". Its signature or credentials may be missing or have expired." * (status in (401, 403))
                raise Refused(str(self.error(cause + hint)), status)
            url = response.next_request.url
        raise self.error(f"it redirects more than {_MOST_REDIRECTS} times")

    def _check(self, response: httpx.Response, span: range | None) -> None:
        headers = response.headers
        if response.status_code == 206:
            sent = re.fullmatch(r"bytes[ =](\d+)-\d+/(\d+|\*)", headers.get("Content-Range", ""))
            if not span or not sent or int(sent[1]) != span.start:
                raise Fault("the server sent another range than was asked for")
            size = None if sent[2] == "*" else int(sent[2])
        else:
            size = int(headers["Content-Length"]) if "Content-Length" in headers else None
        version = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified")
        if not self._seen:
            self.size, self.version, self._seen = size, version, True
        elif version != self.version or (None not in (size, self.size) and size != self.size):
            raise self.changed()


def _retry_after(response: httpx.Response) -> float:
    value: str = response.headers.get("Retry-After", "")
    with suppress(ValueError, OverflowError):
        return float(int(value)) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
    return 0


def _trust_authorities(context: ssl.SSLContext) -> None:
    """Hosts that are set up for requests or curl name their authority in variables of their own."""
    try:
        if os.getenv("SSL_CERT_FILE") or os.getenv("SSL_CERT_DIR"):
            context.load_verify_locations(os.getenv("SSL_CERT_FILE") or None, os.getenv("SSL_CERT_DIR") or None)
        else:
            context.load_verify_locations(certifi.where())
            context.load_default_certs()
        bundles = {os.getenv("REQUESTS_CA_BUNDLE"), os.getenv("CURL_CA_BUNDLE")} - {os.getenv("SSL_CERT_FILE")}
        for bundle in filter(None, bundles):
            context.load_verify_locations(bundle)
    except OSError as error:
        raise UsageError(f"SSL_CERT_FILE, REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE cannot be read: {error}") from error
