"""Downloading a source distribution with unearth: pip does not download one without building it."""

import logging
import os
import re
import ssl
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import httpx2
import unearth
from unearth.fetchers import PyPIClient

from torchkiln.clients.indexes import Indexes
from torchkiln.clients.process import ClientFailure

_CANNOT_GET = (unearth.UnpackError, unearth.URLError, unearth.VCSBackendError, httpx2.HTTPError, OSError)
_DAMAGED = (EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
# Its warnings would show URLs with their tokens.
logging.getLogger("unearth").addHandler(logging.NullHandler())


def unpack(source: str, hashes: Sequence[str], indexes: Indexes, to: Path) -> Path:
    """`source` is a URL or a pin. Returns the folder to build, which is `to` or one in it."""
    urls = _index_urls(indexes)
    # The system's certificates, as pip and uv use.
    with PyPIClient(verify=ssl.create_default_context(), timeout=60) as session:
        session.auth = unearth.auth.MultiDomainBasicAuth(prompting=False, index_urls=urls)
        try:
            if "://" not in source and not indexes.extra.like_pip:
                urls = [_first_that_has(source.partition("==")[0], urls, session)]
            finder = unearth.PackageFinder(
                session,  # type: ignore[arg-type]  # unearth's own client does not fit its protocol
                index_urls=urls,
                find_links=indexes.extra.find_links,
                trusted_hosts=indexes.extra.trusted_hosts,
                ignore_compatibility=True,
                no_binary=[":all:"],
                respect_source_order=True,
            )
            if "://" in source:
                link = unearth.Link(source)
            elif best := finder.find_best_match(source, allow_yanked=True, allow_prereleases=True).best:
                link = best.link
            else:
                raise ClientFailure(f"{' and '.join(urls)} has no wheel for this image, and no source distribution")
            folder = finder.download_and_unpack(link, to, to.parent, {"sha256": list(hashes)} if hashes else None)
        except _CANNOT_GET as error:
            raise ClientFailure(str(error).strip() or "the repository has no such branch, tag or commit") from None
        except _DAMAGED as error:
            raise ClientFailure(f"it is damaged, or not an archive: {error}") from None
    if not any((folder / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise ClientFailure(f"there is no pyproject.toml or setup.py in its folder `{folder.relative_to(to)}`")
    return folder


def _index_urls(indexes: Indexes) -> list[str]:
    """The indexes that uv resolved from, in uv's order."""
    urls = [*(indexes.extra.indexes or os.environ.get("UV_INDEX", "").split())]
    urls.append(indexes.main_for_uv or unearth.PackageFinder().sources[0]["url"])
    return [re.sub(r"^[\w-]+=", "", url) for url in urls]


def _first_that_has(name: str, urls: Sequence[str], session: PyPIClient) -> str:
    """unearth skips an index that fails, and would then download a public package in place of a private one."""
    for url in urls[:-1]:
        if (answer := session.get(f"{url.rstrip('/')}/{name}/", follow_redirects=True)).status_code != 404:
            answer.raise_for_status()
            return url
    return urls[-1]
