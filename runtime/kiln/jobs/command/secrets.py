"""Finds the secrets in a command's arguments and environment, to keep them out of its run folder."""

import os
import re
from collections.abc import Mapping, Sequence

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credentials?|authorization|auth|webhook(_url)?|notify|(db|user)_(pass|pwd))$"
    r"|(^|_)(api|access|secret|private|auth|session|bearer|hf|hub|wandb|github|gh)_?(key|token)(_id)?$|^(key|token|pass)$"
)
_AMBIGUOUS_NAME = re.compile(r"(key|token|pat|pass)(_|$)")
"""As in --eos_token or --text_key. The value decides."""
_CREDENTIAL = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\w[\w+/=.:-]{15,}", re.ASCII)
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|[^\s"',;&}]+)"""
# Within one argument, such as the text after `bash -c`, or JSON.
_NAMED = (
    re.compile(rf"""(?<![\w.-])(?=(?P<name>[\w.-]+)["']?(=|: ?){_VALUE})"""),
    re.compile(rf"(?<![\w.-])(?=(?P<name>--[\w.-]+) +(?!-){_VALUE})"),
)
_PREFIXES = ("hf_", "sk-", "ghp_", "gho_", "ghs_", "github_pat_", "wandb_v1_")
_WITH_PREFIX = rf"\b((?:{'|'.join(_PREFIXES)})(?=[\w-]*[A-Z]|\w*[a-z0-9]{{30}})[\w-]{{30,}})"
_IN_URL = r"://[^/\s:@]*:([^/\s]+)@"
_BY_SHAPE = re.compile(
    rf"{_WITH_PREFIX}|{_IN_URL}|\b(AKIA\w{{16}})|://([\w-]{{20,}})@|(?i:[?&](?:sig|[\w-]*signature)=)([^&\s]+)"
    r"|(?:Bearer|: Basic) +(?=\S*[\d=])([\w.~+/=-]{8,})|(?:hooks\.slack\.com/services|/api/webhooks|/bot/v2/hook)/(\S+)"
    r"|\blogin +(?:--\S+ +)*(\w{30,})|(?:^| )(?:-u|--user)[ =][^\s:]+:(\S+)"
)
_IN_OUTPUT = re.compile(f"{_WITH_PREFIX}|{_IN_URL}".encode())
_SIGNS = [b"@", *map(str.encode, _PREFIXES)]
"""Looking for these first is many times faster."""
_SWITCHES = ("", "true", "false", "none", "null", "on", "off", "bearer", "basic")
_SHORTEST_IN_TEXT, _SHORTEST_VARIABLE = 4, 8


class Secrets:
    def __init__(self, arguments: Sequence[str], environ: Mapping[str, str], script: str = "") -> None:
        given = [_secrets_in(word, before) for before, word in zip(["", *arguments], arguments, strict=False)]
        values = {
            value for each in (*given, _secrets_in(script, "-c")) for value in each if len(value) >= _SHORTEST_IN_TEXT
        }
        for name, value in environ.items():
            values.update(each for each in re.findall(_IN_URL, value) if len(each) >= _SHORTEST_IN_TEXT)
            if _is_secret(name, value) and len(value) >= _SHORTEST_VARIABLE and not value.startswith("/"):
                values.add(value)
        self.values = sorted(map(os.fsencode, values), key=len, reverse=True)
        self.arguments = [self._without(word, own) for word, own in zip(arguments, given, strict=True)]
        """With each secret replaced."""

    def hide(self, text: bytes) -> bytes:
        for value in self.values:
            text = text.replace(value, HIDDEN.encode())
        if any(sign in text for sign in _SIGNS):
            text = _IN_OUTPUT.sub(lambda found: HIDDEN.encode() if found[1] else _without_password(found), text)
        return text

    def _without(self, word: str, own: list[str]) -> str:
        for value in own:
            word = word.replace(value, HIDDEN)
        return os.fsdecode(self.hide(os.fsencode(word)))


def _without_password(url: re.Match[bytes]) -> bytes:
    return url[0][: url.start(2) - url.start()] + f"{HIDDEN}@".encode()


def _secrets_in(word: str, before: str) -> list[str]:
    if re.fullmatch(r"--?[\w.-]+", before) and _is_secret(before, word) and not word.startswith("--"):
        return [word]
    if (
        not re.fullmatch(r"-\w*c", before)
        and (whole := re.fullmatch(r"([+\w.-]+)=(.*)", word, re.DOTALL))
        and _is_secret(*whole.groups())
    ):
        return [whole[2]]
    named = [(found["name"], found["value"].strip("\"'")) for pattern in _NAMED for found in pattern.finditer(word)]
    shaped = [
        value for found in _BY_SHAPE.finditer(f"{before} {word}") for value in found.groups() if value and value in word
    ]
    return sorted([value for name, value in named if _is_secret(name, value)] + shaped, key=len, reverse=True)


def _is_secret(name: str, value: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")
    is_value = value.lower() not in _SWITCHES and not re.fullmatch(r"\$(\{?[A-Z_\d]+(:.*)?\}?|\(.*)", value)
    return is_value and bool(
        _SECRET_NAME.search(words) or (_AMBIGUOUS_NAME.search(words) and _CREDENTIAL.fullmatch(value))
    )
