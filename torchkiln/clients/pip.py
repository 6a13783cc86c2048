"""pip, as the downloader of wheels."""

import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import parse_wheel_filename

from torchkiln.clients import process
from torchkiln.clients.indexes import Indexes


def environment(indexes: Indexes) -> dict[str, str]:
    """URLs go in environment variables, since a command line would show their credentials to every user."""
    extra, links = list(indexes.extra.indexes), list(indexes.extra.find_links)
    if indexes.torch:
        (links if indexes.torch_flat else extra).append(indexes.torch)
    env = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1", "PYTHONUNBUFFERED": "1"}
    if indexes.main:
        # An empty value would leave the machine's own extra indexes in force.
        env |= {"PIP_INDEX_URL": indexes.main, "PIP_EXTRA_INDEX_URL": indexes.main}
    if extra:
        env["PIP_EXTRA_INDEX_URL"] = " ".join(extra)
    if links:
        env["PIP_FIND_LINKS"] = " ".join(links)
    if indexes.extra.trusted_hosts:
        env["PIP_TRUSTED_HOST"] = " ".join(indexes.extra.trusted_hosts)
    return env


def download(
    wheels: Iterable[tuple[str, str | None]],
    *,
    python: str,
    indexes: Indexes,
    folder: Path,
    on_bytes: Callable[[int], None] = lambda count: None,
) -> None:
    """Fetch (file name, SHA-256 if known) pairs into `folder`."""
    lines, tags = [], set()
    for filename, sha256 in wheels:
        name, version, _, wheel_tags = parse_wheel_filename(filename)
        lines.append(f"{name}==={version}" + (f" --hash=sha256:{sha256}" if sha256 else ""))
        tags |= {f"--platform={tag.platform}" for tag in wheel_tags}
    (folder / "wanted.txt").write_text("\n".join(lines))
    seen = 0

    def on_line(line: str) -> bool:
        nonlocal seen
        if match := re.match(r"Progress (\d+) of", line):
            on_bytes(max(int(match[1]) - seen, 0))
            seen = int(match[1])
        return bool(match)

    options = ["--no-deps", "--only-binary=:all:", "--implementation=cp", f"--python-version={python}", *sorted(tags)]
    options += [
        "--ignore-requires-python",
        "--no-cache-dir",
        "--progress-bar=raw",
        "--resume-retries=30",
        "--retries=2",
    ]
    process.run(
        [sys.executable, "-m", "pip", "download", *options, "--dest=.", "--requirement=wanted.txt"],
        cwd=folder,
        env=environment(indexes) | {"TMPDIR": str(folder)},
        on_line=on_line,
    )


def wheel(
    source: str, hashes: Iterable[str], config_settings: Iterable[str], python: str, indexes: Indexes, folder: Path
) -> Path:
    """Build a wheel from `source`, the URL of a folder. If it is a wheel's URL, only download it."""
    if urlsplit(source).path.endswith(".whl"):
        filename = unquote(urlsplit(source).path.rpartition("/")[2])
        platforms = [f"--platform={tag.platform}" for tag in parse_wheel_filename(filename)[3]]
        action = ["download", f"--python-version={python}", *platforms, "--dest=.", "--requirement=wanted.txt"]
        (folder / "wanted.txt").write_text(source + "".join(f" --hash=sha256:{sha256}" for sha256 in hashes))
    else:
        action = ["wheel", source, "--wheel-dir=.", *(f"--config-settings={setting}" for setting in config_settings)]
    options = ["--no-deps", "--no-cache-dir", "--ignore-requires-python"]
    env = environment(indexes) | {"TMPDIR": str(folder), "GIT_TERMINAL_PROMPT": "0"}
    process.run([sys.executable, "-m", "pip", *action, *options], cwd=folder, env=env)
    return next(folder.glob("*.whl"))
