"""What of a URL may be shown, and what of it names the file."""

import re
from urllib.parse import SplitResult, unquote, urlsplit

from triton_shard.errors import UsageError

_V4 = ("algorithm", "credential", "date", "expires", "signedheaders", "security-token", "content-sha256")

# The parameters that come with each kind of signature. Without that signature, the same names may select a file.
_SIGNED_WITH = {
    "x-amz-signature": {f"x-amz-{name}" for name in _V4},  # S3 and its kin.
    "x-goog-signature": {f"x-goog-{name}" for name in _V4},
    # CloudFront, and the older schemes of S3 and Google Cloud Storage.
    "signature": {"expires", "policy", "key-pair-id", "awsaccesskeyid", "googleaccessid", "x-amz-security-token"},
    # Azure's shared access signatures.
    "sig": {"sv", "ss", "srt", "sp", "st", "se", "sip", "spr", "sr", "si", "sdd", "ses"}
    | {"skoid", "sktid", "skt", "ske", "sks", "skv", "saoid", "suoid", "scid"},
}


def is_url(source: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", source) is not None


def shown(source: str) -> str:
    """Safe for a log or a file: a URL loses its password and its query."""
    return _split(source)._replace(query="").geturl() if is_url(source) else source


def without_queries(message: str) -> str:
    """For another library's error message, which may quote a signed URL."""
    return re.sub(r"\?\S+|(?<=://)[^/\s]*@", "", message)


def unsigned(url: str) -> str:
    """The same for every signing of one file, and different for another file. It may still hold a secret."""
    parts = _split(url)
    pairs = [(unquote(pair.partition("=")[0]).lower(), pair) for pair in parts.query.split("&") if pair]
    dropped = {name for signature, _ in pairs if signature in _SIGNED_WITH for name in _SIGNED_WITH[signature]}
    kept = [pair for name, pair in pairs if name not in dropped and name not in _SIGNED_WITH]
    return parts._replace(query="&".join(kept)).geturl()


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        _ = parts.port  # Raises where a password with a slash in it would pass for a host and a path.
    except ValueError:
        raise UsageError("the URL's host or port is not valid") from None
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="")
