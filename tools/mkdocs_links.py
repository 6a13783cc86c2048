"""A MkDocs hook for links to repository files outside docs/, which work on GitHub but are not part of the site.

A linked file is copied into the site, as plain text unless it is an image. A link to a folder becomes its path.
A missing target is a warning, which fails a strict build.
"""

import logging
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_log = logging.getLogger("mkdocs.hooks.repository_links")
_IMAGES = (".png", ".jpg", ".gif", ".svg")
_CODE_OR_LINK = re.compile(
    r"^ *(?P<fence>`{3,}).*?^ *(?P=fence)|`[^`]+`|\[(?P<text>(?:[^][]|\[[^][]*\])*)\]\((?P<url>\.\./[^)\s]*)\)",
    re.MULTILINE | re.DOTALL,
)


def on_page_markdown(markdown: str, *, page: Page, config: MkDocsConfig, files: Files) -> str:
    docs, root = Path(config.docs_dir).resolve(), Path(config.config_file_path).resolve().parent
    folder = (docs / page.file.src_uri).parent

    def rewrite(match: re.Match[str]) -> str:
        text, url = match["text"], match["url"]
        if not url or (target := (folder / unquote(urlsplit(url).path)).resolve()).is_relative_to(docs):
            return match[0]
        if not target.exists() or not target.is_relative_to(root):
            _log.warning("%s links to %s, which is not in the repository.", page.file.src_uri, url)
            return text
        path = target.relative_to(root).as_posix()
        if target.is_dir():
            return text if path in text else f"{text} (`{path}/` in the repository)"
        return f"[{text}]({os.path.relpath(docs / _publish(target, path, config, files), folder)})"

    return _CODE_OR_LINK.sub(rewrite, markdown)


def _publish(target: Path, path: str, config: MkDocsConfig, files: Files) -> str:
    """Adds the file to the site, and returns its path there."""
    uri, content = f"repository/{path}", target.read_bytes()
    if target.suffix not in _IMAGES:
        # Browsers show .txt instead of downloading it, and take the encoding from the byte order mark.
        uri, content = f"{uri}.txt", b"\xef\xbb\xbf" + content
    if not files.get_file_from_path(uri):
        files.append(File.generated(config, uri, content=content))
    return uri
