"""Downloads over HTTPS and from S3. No message shows a credential or an address's query."""

import logging
import os
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple

import httpx
from msgspec import Meta

from clearline.bundles.archive import MAX_ARCHIVE_BYTES, check_size
from clearline.bundles.uris import Location, check_uri
from clearline.errors import ModelError, UsageError
from clearline.records import Document, from_saved_json
from clearline.site.config import ModelSources, Secret
from clearline.site.secrets import reveal

TIMEOUT_SECS = 60
MAX_REDIRECTS = 10

Progress = Callable[[int, int | None], None]  # bytes downloaded, and the total if it is known
# Checked here, because an HTTP library's complaint would quote the value.
HeaderName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]+\Z")]
HeaderValue = Annotated[str, Meta(pattern=r"^[!-~]([ -~]*[!-~])?\Z")]

logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs whole addresses


class Credentials(Document, frozen=True):
    headers: dict[HeaderName, HeaderValue] = {}
    bearer_token: HeaderValue | None = None
    username: str | None = None
    password: str = ""
    access_key_id: HeaderValue | None = None
    secret_access_key: str | None = None
    session_token: HeaderValue | None = None
    region: str | None = None
    endpoint_url: str | None = None


class _Body(NamedTuple):
    chunks: Iterable[bytes]
    size: int | None


def download(
    location: Location,
    target: Path,
    sources: ModelSources,
    secret: Secret | None = None,
    progress: Progress | None = None,
    most: int = MAX_ARCHIVE_BYTES,
) -> None:
    open_body = _from_s3 if location.scheme == "s3" else _from_https
    with open_body(location, sources, _credentials(secret)) as body, target.open("wb") as file:
        check_size(body.size or 0, most)
        for chunk in body.chunks:
            check_size(file.tell() + len(chunk), most)
            file.write(chunk)
            if progress:
                progress(file.tell(), body.size)


def _credentials(secret: Secret | None) -> Credentials:
    if secret is None:
        return Credentials()
    try:
        return from_saved_json(reveal(secret), Credentials)
    except ValueError:
        keys = ", ".join(Credentials.__struct_encode_fields__)
        raise UsageError(
            "CREDENTIALS_INVALID", f"credentials are a JSON object of one-line texts among {keys}"
        ) from None


@contextmanager
def _from_https(
    start: Location, sources: ModelSources, credentials: Credentials
) -> Iterator[_Body]:
    location = start
    verify = sources.verify_tls and ssl.create_default_context(cafile=sources.ca_file)
    try:
        for _ in range(MAX_REDIRECTS + 1):
            offered = credentials if location.origin == start.origin else Credentials()
            with httpx.stream(
                "GET",
                location.url,
                headers=_headers(offered),
                auth=(offered.username, offered.password) if offered.username else None,
                verify=verify,
                timeout=TIMEOUT_SECS,
            ) as response:
                if response.has_redirect_location:
                    location = _redirect(location, response.headers["location"], sources)
                    continue
                if response.status_code != httpx.codes.OK:
                    raise _failed(location, f"the server answered {response.status_code}")
                length = response.headers.get("content-length", "")
                yield _Body(response.iter_raw(), int(length) if length.isdecimal() else None)
                return
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise _failed(location, str(error) or type(error).__name__) from None
    raise _failed(start, f"more than {MAX_REDIRECTS} redirects")


def _headers(credentials: Credentials) -> dict[str, str]:
    token = credentials.bearer_token
    bearer = {"Authorization": f"Bearer {token}"} if token else {}
    return {"Accept-Encoding": "identity"} | credentials.headers | bearer


def _redirect(current: Location, target: str, sources: ModelSources) -> Location:
    try:
        location = check_uri(current.join(target), sources)
    except UsageError as error:
        raise ModelError(error.code, f"{current} redirects, and {error.message}") from None
    if location.scheme != "https":
        raise ModelError("MODEL_URI_SCHEME_NOT_ALLOWED", f"{current} redirects away from HTTPS")
    return location


@contextmanager
def _from_s3(
    location: Location, sources: ModelSources, credentials: Credentials
) -> Iterator[_Body]:
    try:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise UsageError("EXTRA_MISSING", "s3:// needs `pip install 'clearline[s3]'`") from None
    # Left alone, boto3 asks the instance metadata service whenever it has no keys.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    try:
        session = boto3.Session(
            credentials.access_key_id,
            credentials.secret_access_key,
            credentials.session_token,
            credentials.region,
        )
        config = Config(
            connect_timeout=TIMEOUT_SECS,
            read_timeout=TIMEOUT_SECS,
            retries={"mode": "standard"},
            signature_version=None if session.get_credentials() else UNSIGNED,
        )
        verify = sources.verify_tls and (str(sources.ca_file) if sources.ca_file else None)
        with closing(
            session.client(
                "s3", endpoint_url=credentials.endpoint_url, verify=verify, config=config
            )
        ) as client:
            reply = client.get_object(Bucket=location.host, Key=location.path[1:])
            with closing(reply["Body"]) as body:
                yield _Body(body.iter_chunks(1 << 20), reply.get("ContentLength"))
    except ClientError as error:
        raise _failed(location, f"the server answered {error.response['Error']['Code']}") from None
    except (BotoCoreError, ValueError) as error:
        raise _failed(location, type(error).__name__) from None  # its text may quote a secret


def _failed(location: Location, why: str) -> ModelError:
    return ModelError("DOWNLOAD_FAILED", f"cannot download {location}: {why}")
