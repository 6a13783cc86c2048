"""Reads single files of a wheel on an index, through HTTP ranges, since torch's is a gigabyte."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx2

from torchkiln.clients.process import ClientError

_READ_BYTES = 2**17


class _RemoteFile(io.RawIOBase):
    def __init__(self, session: httpx2.Client, url: str, size: int | None) -> None:
        self._session, self._url, self._at = session, url, 0
        self._size = size or int(session.head(url, follow_redirects=True).raise_for_status().headers["Content-Length"])
        # A zip file's directory is at its end, and is read in several small steps.
        self._tail_start = max(0, self._size - _READ_BYTES)
        self._tail = self._range(self._tail_start, self._size)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, end = self._at, self._size if size < 0 else min(self._size, self._at + size)
        self._at = end
        head = self._range(start, min(end, self._tail_start)) if start < min(end, self._tail_start) else b""
        return head + self._tail[max(0, start - self._tail_start) : max(0, end - self._tail_start)]

    def _range(self, start: int, end: int) -> bytes:
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with self._session.stream("GET", self._url, headers=headers, follow_redirects=True) as reply:
            if reply.raise_for_status().status_code != httpx2.codes.PARTIAL_CONTENT and end - start < self._size:
                raise ClientError("the index does not serve parts of a file")
            return reply.read()[: end - start]


@contextmanager
def open_wheel(file: dict[str, Any], session: httpx2.Client) -> Iterator[zipfile.ZipFile]:
    """`file` is one of the `wheels` of a pylock.toml."""
    url = file.get("url", "")
    try:
        is_remote = url.startswith("http")
        source = (
            _RemoteFile(session, url, file.get("size")) if is_remote else unquote(urlsplit(url).path or file["path"])
        )
        with zipfile.ZipFile(source) as wheel:
            yield wheel
    except (httpx2.HTTPError, zipfile.BadZipFile, KeyError, OSError) as error:
        raise ClientError(f"cannot read {url}: {error}") from None
