"""The objects under an s3:// address, through fsspec, and their parallel download."""

import hashlib
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from kiln.errors import InputError, KilnError, size
from kiln.settings.value_types import Address

PART_BYTES = 8 * 2**20
_PARTS_AT_ONCE = 4
_BY_HOST_NAME = (".aliyuncs.com", ".myqcloud.com")
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_ENDPOINT = "AWS_ENDPOINT_URL (and AWS_DEFAULT_REGION)"

_THREADS = 16
_PAUSES = (1, 4, 10)
_SECONDS_BETWEEN_LINES = 10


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


@dataclass(frozen=True)
class Download:
    name: str
    listed: Listed
    target: Path


def below(folder: Path, name: str) -> Path:
    """The local path of an object. Rejects keys that are not valid paths or would escape `folder`."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or any(len(os.fsencode(part)) > 255 for part in parts):
        raise InputError(f"the object {name!r} does not have a valid file name.", "rename it in the bucket.")
    return folder / PurePosixPath(name)


def is_copied(wanted: Download) -> bool:
    """A complete copy has the object's size and modification time."""
    status = wanted.target.stat() if wanted.target.is_file() else None
    return bool(status and (status.st_size, int(status.st_mtime)) == (wanted.listed.bytes, wanted.listed.modified))


def download(bucket: Bucket, files: Sequence[Download], partials: Path, *, what: str, fix: str) -> None:
    """`fix` is the advice shown if the disk is too small."""
    if not (missing := [wanted for wanted in files if not is_copied(wanted)]):
        return
    partials.mkdir(parents=True, exist_ok=True)
    total = sum(wanted.listed.bytes for wanted in missing)
    begun = sum(path.stat().st_size for path in partials.iterdir())
    if total - begun > (free := shutil.disk_usage(partials).free):
        cause = f"{what} takes {size(total - begun)}, and the disk of {partials.parent} has {size(free)} free."
        raise InputError(cause, fix)
    queue, cancelled = iter(missing), threading.Event()
    with _progress(f"copying {what}", len(missing), total) as count:

        def work() -> None:
            try:
                while not cancelled.is_set() and (wanted := next(queue, None)):
                    _copy(bucket, wanted, partials, count, cancelled)
            except BaseException:
                cancelled.set()
                raise

        pool = ThreadPoolExecutor(_THREADS)
        try:
            for worker in wait([pool.submit(work) for _ in range(_THREADS)]).done:
                worker.result()
        finally:
            cancelled.set()
            pool.shutdown(wait=False)
    shutil.rmtree(partials)


def _copy(
    bucket: Bucket, wanted: Download, partials: Path, count: Callable[[int], None], cancelled: threading.Event
) -> None:
    listed = wanted.listed
    partial = partials / hashlib.sha256(repr((wanted.name, listed)).encode()).hexdigest()
    with partial.open("ab") as file:
        count(file.tell())
        while (start := file.tell()) < listed.bytes:
            if cancelled.is_set():
                return
            part = _read(bucket, wanted.name, start, end := min(start + PART_BYTES, listed.bytes), cancelled)
            if len(part) != end - start:
                raise ObjectMissingError(
                    f"{wanted.name} of {bucket.address} changed while it was copied.", "run it again."
                )
            count(file.write(part))
            file.flush()
    os.utime(partial, (listed.modified, listed.modified))
    wanted.target.parent.mkdir(parents=True, exist_ok=True)
    partial.replace(wanted.target)


def _read(bucket: Bucket, name: str, start: int, end: int, cancelled: threading.Event) -> bytes:
    for pause in _PAUSES:
        try:
            return bucket.read(name, start, end)
        except Unreachable:
            if cancelled.wait(pause):
                raise
    return bucket.read(name, start, end)


@contextmanager
def _progress(title: str, files: int, total: int) -> Iterator[Callable[[int], None]]:
    columns = (
        TextColumn("{task.percentage:.0f}%"),
        BarColumn(),
        DownloadColumn(binary_units=True),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
    )
    is_terminal, told = sys.stderr.isatty(), time.monotonic()
    print(f"{title}: {files:,} file{'' if files == 1 else 's'}, {size(total)}", file=sys.stderr, flush=True)
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total)

    def count(more: int) -> None:
        nonlocal told
        bar.advance(task, more)
        if not is_terminal and time.monotonic() - told > _SECONDS_BETWEEN_LINES:
            told = time.monotonic()
            print(f"{title}: {bar.tasks[0].percentage:.0f}%", file=sys.stderr, flush=True)

    if is_terminal:
        bar.start()
    try:
        yield count
    finally:
        if is_terminal:
            bar.stop()
