"""Finds the secrets in a command's arguments and environment, to keep them out of its run folder."""

import os
import re
from collections.abc import Mapping, Sequence

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|pwd|pass|credentials?|authorization|auth|webhook(_url)?|notify)$"
    r"|(^|_)(api|access|secret|private|account|license|wandb|openai|comet|swanlab)_?key(_id)?$|^key$|(^|_)token$"
)
_NOT_SECRET = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|image|video|stop|start|end|special|placeholder|initializer|class|max|per)_token$"
    r"|(forward|backward|single|second)_pass$|^(old)?pwd$"
)
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|[^\s"',;&}]+)"""
# Within one argument, such as the text after `bash -c`, or JSON.
_NAMED = (
    re.compile(rf"""(?<![\w.-])(?=(?P<name>[\w.-]+)["']?(=|: ?){_VALUE})"""),
    re.compile(rf"(?<![\w.-])(?=(?P<name>--[\w.-]+) +(?!-){_VALUE})"),
)
_BY_SHAPE = re.compile(
    r"://[^/\s:@]*:([^/\s]+)@|://([\w-]{20,})@|(?:Bearer|Basic) +([\w.~+/=-]{8,})|[?&](?:sig|[\w-]*signature)=([^&\s]+)"
    r"|\b(hf_[a-z0-9]{30,}|sk-[\w-]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|wandb_v1_\w{30,}|AKIA\w{16})"
    r"|(?:hooks\.slack\.com/services|/api/webhooks|/bot/v2/hook)/(\S+)",
    re.IGNORECASE,
)
_SWITCHES = ("", "true", "false", "none", "null", "on", "off", "bearer", "basic")
_SHORTEST_IN_TEXT, _SHORTEST_VARIABLE = 4, 8


class Secrets:
    def __init__(self, arguments: Sequence[str], environ: Mapping[str, str]) -> None:
        given = [_secrets_in(word, before) for before, word in zip(["", *arguments], arguments, strict=False)]
        values = {value for each in given for value in each if len(value) >= _SHORTEST_IN_TEXT}
        for name, value in environ.items():
            if _is_secret(name, value) and len(value) >= _SHORTEST_VARIABLE and not value.startswith("/"):
                values.add(value)
        self.values = sorted(map(os.fsencode, values), key=len, reverse=True)
        self.arguments = [self._without(word, own) for word, own in zip(arguments, given, strict=True)]
        """With each secret replaced."""

    def hide(self, text: bytes) -> bytes:
        for value in self.values:
            text = text.replace(value, HIDDEN.encode())
        return text

    def _without(self, word: str, own: list[str]) -> str:
        for value in own:
            word = word.replace(value, HIDDEN)
        return os.fsdecode(self.hide(os.fsencode(word)))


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
    shaped = [value for found in _BY_SHAPE.finditer(word) for value in found.groups() if value]
    return sorted([value for name, value in named if _is_secret(name, value)] + shaped, key=len, reverse=True)


def _is_secret(name: str, value: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")
    is_value = value.lower() not in _SWITCHES and not re.fullmatch(r"\$\{?[A-Z_]+\}?", value)
    return is_value and bool(_SECRET_NAME.search(words)) and not _NOT_SECRET.search(words)
