"""The objects under an s3:// address, through fsspec. Uses only calls that both S3 and Aliyun OSS support."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kiln.errors import InputError, KilnError
from kiln.settings.address import Address

PART_BYTES = 8 * 2**20
_PARTS_AT_ONCE = 4
_BY_HOST_NAME = (".aliyuncs.com", ".myqcloud.com")
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_ENDPOINT = "AWS_ENDPOINT_URL (and AWS_DEFAULT_REGION)"


class Unreachable(KilnError):
    """A failure that may be temporary, so a retry can succeed."""


class ObjectMissingError(KilnError):
    """An object that was listed has been deleted or replaced."""


@dataclass(frozen=True)
class Listed:
    bytes: int
    modified: int
    etag: str


class Bucket:
    """Names are relative to the address. The name "" is the address itself."""

    def __init__(self, address: Address) -> None:
        try:
            import s3fs
        except ImportError:
            raise InputError(f"{address} needs s3fs, which is not installed.", "pip install s3fs") from None
        self.address, host = address, urlsplit(endpoint()).hostname or ""
        self._is_bucket_domain = host.endswith(_BY_HOST_NAME) and host.startswith(f"{address.bucket}.")
        """Whether the endpoint is bound to this bucket, whose name must then be left out of the URL path."""
        self._is_domain_checked = True
        with self._explained():
            from aiobotocore.session import AioSession

            (session := AioSession()).register("before-sign.s3", self._leave_out_bucket)
            options = _options(by_host_name=host.endswith(_BY_HOST_NAME) and not self._is_bucket_domain)
            self.fs = s3fs.S3FileSystem(
                session=session, config_kwargs=options, use_listings_cache=False, skip_instance_cache=True
            )
        self.fs.retries = 2  # the callers know how long it is worth trying
        self._is_domain_checked = host.endswith((*_BY_HOST_NAME, ".amazonaws.com")) or not re.search(r"\.[a-z]+$", host)

    def list(self, start: str = "") -> dict[str, Listed]:
        with self._explained():
            found = self.fs.find(self.address.path, detail=True, prefix=start)
        return {
            path.removeprefix(self.address.path).removeprefix("/"): Listed(
                info["size"], int(info["LastModified"].timestamp()), info.get("ETag", "")
            )
            for path, info in found.items()
            if info["type"] == "file" and not path.endswith("/")
        }

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._explained():
            return self.fs.cat_file(self._path(name), start=start, end=end, max_concurrency=1)

    def write(self, name: str, content: bytes) -> None:
        with self._explained():
            self.fs.pipe_file(self._path(name), content)

    def upload(self, file: Path, name: str, on_bytes: Callable[[int], None]) -> None:
        from fsspec.callbacks import Callback

        class Counting(Callback):
            def relative_update(self, inc: int = 1) -> None:
                on_bytes(inc)

        # S3 takes at most 10,000 parts.
        part = max(PART_BYTES, file.stat().st_size // 9_999)
        with self._explained():
            self.fs.put_file(str(file), self._path(name), Counting(), chunksize=part, max_concurrency=_PARTS_AT_ONCE)

    def delete(self, name: str) -> None:
        """One at a time: OSS rejects botocore's batch delete."""
        with self._explained():
            self.fs.rm_file(self._path(name))

    def abort_uploads(self, start: str) -> None:
        """The parts of an interrupted multipart upload are billed, but do not show in listings."""
        bucket, _, key = self._path(start).partition("/")
        with self._explained():
            for upload in self.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", []):
                self.fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    def _path(self, name: str) -> str:
        return f"{self.address.path}/{name}" if name else self.address.path

    def _detect_bucket_domain(self) -> None:
        """Detects a custom domain bound to one bucket: it treats the bucket name in the path as an object key."""
        try:
            self.fs.call_s3("list_objects_v2", Bucket=self.address.bucket, MaxKeys=1)
        except (FileNotFoundError, PermissionError) as error:
            answer = getattr(error.__cause__, "response", {})
            self._is_bucket_domain = answer.get("Error", {}).get("Code") == "NoSuchKey"
        self._is_domain_checked = True

    def _leave_out_bucket(self, request: Any, **others: Any) -> None:
        if self._is_bucket_domain:
            parts = urlsplit(request.url)
            path = re.sub(rf"^/{re.escape(self.address.bucket)}(/|$)", "/", parts.path)
            request.url, request.auth_path = parts._replace(path=path).geturl(), None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            if not self._is_domain_checked:
                self._detect_bucket_domain()
            yield
        except Exception as error:
            raise _explain(error, self.address) from None


def endpoint() -> str:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")


def _options(*, by_host_name: bool) -> dict[str, Any]:
    options: dict[str, Any] = {
        "connect_timeout": 10,
        "read_timeout": 30,
        "max_pool_connections": 32,
        "retries": {"mode": "standard", "total_max_attempts": 2},
        # By default botocore sends a checksum after the body, which OSS and others refuse.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    }
    if by_host_name:
        options["s3"] = {"addressing_style": "virtual"}
    return options


def _explain(error: Exception, address: Address) -> KilnError:
    """Uses only the error's type and code: the server's message may quote the request, credentials included."""
    from botocore import exceptions as boto

    cause = next(
        (each for each in (error, error.__cause__, error.__context__) if isinstance(each, boto.ClientError)), None
    )
    if cause:
        code, status = (
            cause.response.get("Error", {}).get("Code"),
            cause.response["ResponseMetadata"].get("HTTPStatusCode", 0),
        )
        if code == "NoSuchBucket":
            return InputError(f"there is no bucket {address.bucket}.", f"create it, or check its name and {_ENDPOINT}.")
        if code == "PublicEndpointForbidden":
            fix = "set AWS_ENDPOINT_URL to a custom domain of the bucket, or within Aliyun to the internal endpoint."
            return InputError(
                f"OSS does not serve {address} at its public endpoint to accounts created since 2025-03-20.", fix
            )
        if status in (404, 416):
            return ObjectMissingError(
                f"an object under {address} was deleted or replaced.", "run the same command again."
            )
        if status < 500 and status not in (408, 429) and code != "RequestTimeout":
            fix = f"check {_KEYS}, their permissions, {_ENDPOINT}, and this machine's clock."
            return InputError(f"{address} refused: {code}.", fix)
        why = f"it answered {code}"
    elif isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
        return InputError(f"there are no credentials for {address}.", f"set {_KEYS}.")
    elif isinstance(error, ValueError | boto.ProfileNotFound | boto.ConfigParseError | boto.ParamValidationError):
        return InputError(
            f"the settings for {address} are not valid.",
            f"check its name, {_ENDPOINT}, which begins with https://, and ~/.aws.",
        )
    elif isinstance(error, boto.InvalidConfigError):
        return InputError(f"the settings for {address} are not valid: {error}", "check AWS_* and ~/.aws.")
    elif isinstance(error, OSError) and error.filename:
        why = f"{error.filename}: {error.strerror}"
    else:
        why = " ".join(re.findall(r"SSL|[A-Z][a-z]+", type(error).__name__)).lower()
    return Unreachable(f"cannot reach {address}: {why}.", f"check the network and {_ENDPOINT}, and run it again.")
