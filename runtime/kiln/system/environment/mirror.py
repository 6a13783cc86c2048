"""KILN_MIRROR=NAME: points pip, uv, conda, apt and the model hub at one of the manifest's mirror profiles."""

import contextlib
import os
import platform
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from kiln.errors import InputError
from kiln.system.manifest import installed_manifest, load_manifest

SOURCES_LIST = Path("/etc/apt/sources.list")
_SOURCE_LINE = re.compile(
    r"^([ \t]*deb(?:-src)?[ \t]+(?:\[[^\]\n]*\][ \t]+)?)(https?://\S+)([ \t]+)(\S+)", re.MULTILINE
)


def apply_mirror() -> None:
    name = os.environ.get("KILN_MIRROR")
    if not name:
        return
    try:
        profile = _profile(name)
    except InputError as error:
        print(f"warning: {error.cause}\nfix:     {error.fix}", file=sys.stderr)
        del os.environ["KILN_MIRROR"]  # so that the programs started from here do not repeat the warning
        return
    for variable, address in _variables(profile).items():
        if address and not os.environ.get(variable):
            os.environ[variable] = address
    if installed_manifest():
        return  # outside an image, apt's configuration belongs to the machine's owner
    # Only root on a writable file system can use apt at all.
    with contextlib.suppress(OSError, UnicodeError):
        sources = SOURCES_LIST.read_text()
        if (mirrored := mirrored_sources(sources, profile, ubuntu=_is_ubuntu())) != sources:
            SOURCES_LIST.write_text(mirrored)


def mirrored_sources(sources: str, profile: Mapping[str, str], *, ubuntu: bool) -> str:
    """The text of a one-line-format sources.list, with the profile's addresses."""

    def mirrored(line: re.Match[str]) -> str:
        start, address, gap, suite = line.groups()
        # Ubuntu keeps its security suite in the same archive.
        client = "ubuntu" if ubuntu else "apt_security" if suite.endswith("-security") else "apt"
        return f"{start}{profile.get(client, address)}{gap}{suite}"

    return _SOURCE_LINE.sub(mirrored, sources)


def _profile(name: str) -> Mapping[str, str]:
    manifest = load_manifest()
    profiles = manifest.mirrors if manifest else {}
    if name not in profiles:
        # A user may have put a URL here, and a URL may hold a password.
        shown = "a URL" if "/" in name or "@" in name else repr(name)
        raise InputError(
            f"KILN_MIRROR is {shown}, which is not a mirror profile; using the default sources.",
            f"use one of: {', '.join(sorted(profiles))}."
            if profiles
            else "unset it: no mirror profiles are installed.",
        )
    return profiles[name]


def _variables(profile: Mapping[str, str]) -> dict[str, str | None]:
    # conda and mamba append the channel's name to the alias.
    alias, _, channel = profile.get("conda", "").rstrip("/").rpartition("/")
    conda = alias if channel == "conda-forge" else None
    return {
        "PIP_INDEX_URL": profile.get("pip"),
        # UV_INDEX_URL is the older name of the same setting, and would lose to the new one.
        "UV_DEFAULT_INDEX": None if os.environ.get("UV_INDEX_URL") else profile.get("pip"),
        "HF_ENDPOINT": profile.get("models"),
        "CONDA_CHANNEL_ALIAS": conda,
        "MAMBA_CHANNEL_ALIAS": conda,
    }


def _is_ubuntu() -> bool:
    try:
        return platform.freedesktop_os_release().get("ID") == "ubuntu"
    except OSError:
        return False
