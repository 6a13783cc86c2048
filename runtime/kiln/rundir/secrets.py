"""Finds the secrets that a job was given, to keep them out of its log, its records and its bucket."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

HIDDEN = "***"
CREDENTIAL_FILE = re.compile(
    r"\.env(\..*|rc)?|.*\.(env|pem|p12)|[._]netrc|\.(git|git-credentials|pgpass|my\.cnf|pypirc|npmrc|s3cfg|ossutilconfig)"
    r"|\.(aws|ssh|kube|docker|gnupg)|id_(rsa|ecdsa|ed25519)"
)
"""The names of files and folders that are never uploaded."""
CREDENTIAL_SUFFIXES = (".env", ".pem", ".p12")

_SECRET_NAME = re.compile(
    r"(secret|password|passwd|passphrase)$|_pwd$|(db|user|sql|pg|redis|mail|smtp|admin|root)_?pass$"
    r"|(^|_)(credentials?|authorization|auth|webhook(_url)?|notify)$"
    r"|(^|_)(api|access|account|secret|private|auth|session|bearer|hf|hub|wandb|github|gh)_?(key|token)(_id)?$"
)
_BARE_NAMES = ("key", "token", "pass", "pwd")
"""As in --pass 1000. A number is no secret."""
_AMBIGUOUS_NAME = re.compile(r"(key|token|pat|pass)(_|$)")
"""As in --eos_token or --text_key. The value decides."""
_CREDENTIAL = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/][\w+/=.:-]{15,}", re.ASCII)
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|[^\s"',;&}]+)"""
# Within one text, such as that after `bash -c`, JSON, a connection string or a .netrc.
_NAMED = (
    re.compile(rf"""(?<![\w.-])(?=(?P<name>[\w.-]+)["']?( += *(?!=)|= +(?=\S+\s*$)|=|: ?){_VALUE})""", re.MULTILINE),
    re.compile(rf"(?<![\w.-])(?=(?P<name>--[\w.-]+) +(?!-){_VALUE})"),
    re.compile(rf"\blogin +\S+\s+(?P<name>password) +{_VALUE}"),
)
_STRING_OR_COMMENT = re.compile(r"""'([^'\n]*)'|"([^"\n]*)"|#(.*)""")
_ASSIGNED_IN_PYTHON = re.compile(
    r"""(?<![\w.-])(?=(?P<name>[\w.-]+)(?:["']?\]?(?:: *[\w |]+)? *[=:]|(?P<argument>["'],(?: *\w+=\w+,)*))"""
    r"""[\s+]*(?:default=)?[rb]?(?P<quote>["'])(?P<value>.*?)(?P=quote))"""
)
"""As in `KEY: str = "…"`, `os.environ["KEY"] = "…"` and `os.getenv("KEY", "…")`."""
_SECRET_WORD = r"(?i:(?<![a-z])(?:(?:api)?(?:key|token)|secrets?|passw(?:or)?d|credentials?|auth|login)(?![a-z]))"
_NEAR_A_SECRET_WORD = re.compile(rf"{_SECRET_WORD}(?=(.{{0,200}}(?:\n.{{0,200}})?))")
_KEY_SHAPED = re.compile(r"(?i:(revision|commit|sha\d*|hash|md5|checksum)\W{1,5})?(?<![A-Za-z\d])([A-Za-z\d]{20,})")
_PREFIXES = ("hf_", "sk-", "ghp_", "gho_", "ghs_", "github_pat_", "wandb_v1_")
_WITH_PREFIX = rf"\b((?:{'|'.join(_PREFIXES)})(?=[\w-]*[A-Z]|\w*[a-z0-9]{{30}})[\w-]{{30,}})"
_IN_URL = r"://[^/\s:@]*:([^/\s]+)@"
_BY_SHAPE = re.compile(
    rf"{_WITH_PREFIX}|{_IN_URL}|\b(AKIA\w{{16}})|://([\w-]{{20,}})@|(?i:[?&](?:sig|[\w-]*signature)=)([^&\s]+)"
    r"|(?:Bearer|: Basic) +(?=\S*[\d=])([\w.~+/=-]{8,})|(?:hooks\.slack\.com/services|/api/webhooks|/bot/v2/hook)/(\S+)"
    r"|\blogin +(?:--\S+ +)*(\w{30,})|(?:^| )(?:-u|--user)[ =][^\s:]+:(\S+)"
)
_IN_CONNECTION_STRING = r"""(?i:password|;pwd|accountkey|accesskey)=["']?([^\s"';&,)]+)"""
_PRIVATE_KEY = (
    r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?=[\w+/]{40}|Proc-Type:|Version:|Comment:)"
    r"((?:[\w+/=\s:,.]|\\[rn/]|-(?!-))+)"
)
UNFINISHED_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----([\w+/=\s:,]|-(?!-))*\Z")
_IN_OUTPUT = re.compile(f"{_WITH_PREFIX}|{_IN_URL}|{_IN_CONNECTION_STRING}|{_PRIVATE_KEY}".encode())
_IN_A_FILE = re.compile(rf"{_WITH_PREFIX}|\w://[\w.%-]*:([\w.~%!+=^#-]+)@\w|{_PRIVATE_KEY}".encode())
"""Stricter, since a match changes a file that a program reads."""
_CONTROL_CHARACTER, _SURELY_KEY = re.compile(rb"[\x00-\x06]"), 30
_IN_A_PICKLE = r"(?s:\x94\x8c.|(?:q.|r....)X.\x00\x00\x00)"
"""Between a dictionary's key and its value."""
_SIGNS = [b"@", b"word=", b"pwd=", b"key=", b"private key", *map(str.encode, _PREFIXES)]
"""Looking for these first is many times faster."""
_SWITCHES = ("", "true", "false", "none", "null", "on", "off", "bearer", "basic")
SHORTEST_IN_A_LOG, _SHORTEST_IN_ARGUMENTS = 4, 8
_READ_BYTES = 2**16

Span = tuple[int, int]


class _Secret(NamedTuple):
    name: str
    value: str

    @property
    def is_distinctive(self) -> bool:
        """Whether it cannot occur by chance. Masking `postgres` everywhere would break a tokenizer's vocabulary."""
        is_mixed = re.search(r"\d", self.value) and re.search(r"[A-Za-z]", self.value)
        if self.value.startswith(("<", "[")):  # a special token
            return False
        if self.is_certain:
            return len(self.value) >= (8 if is_mixed else 20)
        return bool(is_mixed) and (
            len(self.value) >= 12
            if _words_of(self.name) in ("token", "pass", "pwd")
            else bool(re.search(r"[A-Za-z0-9]{12}", self.value))
        )

    @property
    def is_certain(self) -> bool:
        """Not so for the word after --key."""
        return not self.name or bool(_SECRET_NAME.search(_words_of(self.name)))

    def spellings(self) -> set["_Secret"]:
        """As a dictionary or JSON prints it, and each long line of a private key."""
        lines = [line for line in self.value.splitlines() if len(line) >= 20 and not line.startswith("-----")]
        return {
            self._replace(value=each)
            for each in (self.value, repr(self.value)[1:-1], json.dumps(self.value)[1:-1], *lines)
        }

    @property
    def in_context(self) -> bytes:
        """A pattern for the value, where it follows its name or is a URL's password."""
        name, value = _words_of(self.name).replace("_", "[^a-z0-9]?") or "://", re.escape(self.value)
        before = rf"""(?i:{name})["']?(?: ?[=:,]\s*| +|\n *- |{_IN_A_PICKLE})["']?"""
        after = r"(?:(?![\w.])|(?=[qr](?s:.){0,4}[^ -~]))"
        return os.fsencode(f"{before}({value}){after}|:({value})@")


class Secrets:
    def __init__(
        self, arguments: Sequence[str], environ: Mapping[str, str], script: str = "", known: Iterable[_Secret] = ()
    ) -> None:
        """`script` is the text of a shell script, which `set -x` would print."""
        given = [_secrets_in(word, before) for before, word in zip(["", *arguments], arguments, strict=False)]
        found = {*known, *_secrets_in(script, "-c"), *(secret for each in given for secret in each)}
        for name, value in environ.items():
            found.update([_Secret(name, value)] if _is_secret(name, value) else _secrets_in(value, "-c"))
        for path in _credential_files(environ):
            found.update(_secrets_in(_start_of(path), "-c"))
        for word in arguments:  # in code, `password=args.password` is no secret
            named = _secrets_in(_start_of(Path(word.rpartition("=")[2])), "-c")
            found.update(each for each in named if each.is_distinctive and _CREDENTIAL.fullmatch(each.value))
        found = {spelling for secret in found for spelling in secret.spellings()}
        self._distinctive = {os.fsencode(each.value) for each in found if each.is_distinctive}
        self._plain = {(os.fsencode(it.value), it.in_context, it.is_certain) for it in found if not it.is_distinctive}
        self.longest = max([*map(len, self._distinctive), *(len(each[1]) for each in self._plain)], default=0)
        self.arguments = [self._without(word, own) for word, own in zip(arguments, given, strict=True)]
        """With each secret replaced."""

    def hide(self, text: bytes, shortest: int = SHORTEST_IN_A_LOG) -> bytes:
        """For a log, where more is hidden than in a file that a program will read."""
        spans, lowered = self.find(text) + self.find_plain(text, shortest), text.lower()
        if any(sign in lowered for sign in _SIGNS):
            spans += [found.span(found.lastindex or 0) for found in _IN_OUTPUT.finditer(text)]
        parts, position = [], 0
        for start, end in sorted(spans):
            if start >= position:
                parts += [text[position:start], HIDDEN.encode()]
            position = max(position, end)
        return b"".join([*parts, text[position:]])

    def hide_in(self, text: str) -> str:
        return self.hide(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")

    def find(self, content: bytes) -> list[Span]:
        """The secrets that cannot occur by chance."""
        present = (value for value in self._distinctive if value in content)
        return [found.span() for value in present for found in re.finditer(re.escape(value), content)]

    def find_by_shape(self, content: bytes) -> list[Span]:
        is_possible = any(sign.encode() in content for sign in ("://", "PRIVATE KEY", *_PREFIXES))
        found = list(_IN_A_FILE.finditer(content)) if is_possible else []
        # In a pickle, letters that belong to the format follow the key, so where it ends is not known.
        is_binary = bool(found) and _CONTROL_CHARACTER.search(content)
        return [
            (each.start(), each.start() + _SURELY_KEY) if each[1] and is_binary else each.span(each.lastindex or 0)
            for each in found
        ]

    def find_plain(self, content: bytes, shortest: int | None = None) -> list[Span]:
        """The others: beside their names, and as whole words if they have at least `shortest` characters."""
        spans = []
        for value, pattern, is_certain in self._plain:
            if (is_certain or shortest) and value in content:
                as_word = (
                    rb"|(?<![\w.])(%b)(?!\w|\.\w)" % re.escape(value) if shortest and len(value) >= shortest else b""
                )
                spans += [found.span(found.lastindex or 0) for found in re.finditer(pattern + as_word, content)]
        return spans

    def _without(self, word: str, own: list[_Secret]) -> str:
        for secret in own:
            word = word.replace(secret.value, HIDDEN)
        return os.fsdecode(self.hide(os.fsencode(word), _SHORTEST_IN_ARGUMENTS))


def secrets_in_source(text: str, *, is_python: bool) -> list[_Secret]:
    """`key=lambda`, `token=args.token` and `key: image` are code. In Python, only strings and comments count."""
    pieces = ["".join(each) for each in _STRING_OR_COMMENT.findall(text)] if is_python else [text]
    found = [secret for piece in pieces for secret in _secrets_in(piece, "-c")]
    # A string may span lines.
    found += [each for each in _secrets_in(text, "-c") if not each.name or _CREDENTIAL.fullmatch(each.value)]
    for each in _ASSIGNED_IN_PYTHON.finditer(text.replace('\\"', '"')):  # a notebook escapes its quotes
        secret = _Secret(each["name"], each["value"])
        if _is_secret(*secret) and (secret.is_distinctive or not each["argument"]):
            found.append(secret)
    # However it is spelled: what looks like a key, soon after a word for one or in a file that is named so.
    is_of_secrets = not is_python and re.search(_SECRET_WORD, text.partition("\n")[0])
    for piece in [text] if is_of_secrets else _NEAR_A_SECRET_WORD.findall(text):
        shaped = (value for label, value in _KEY_SHAPED.findall(piece) if not label)
        found += [_Secret("", value) for value in shaped if len(re.findall(r"\d+[A-Za-z]", value)) > 2]
    return [each for each in found if each.is_certain or each.is_distinctive]


def credential_files_in(folder: Path) -> list[str]:
    found = (Path(parent, name) for parent, folders, files in os.walk(folder) for name in (*folders, *files))
    return sorted(str(path.relative_to(folder)) for path in found if CREDENTIAL_FILE.fullmatch(path.name))


def _credential_files(environ: Mapping[str, str]) -> Iterator[Path]:
    """Where a script's libraries find their keys."""
    yield from Path().glob(".env*")
    if home := environ.get("HOME"):
        yield from (Path(home, ".netrc"), Path(environ.get("HF_HOME") or f"{home}/.cache/huggingface", "token"))
        yield Path(environ.get("AWS_SHARED_CREDENTIALS_FILE") or f"{home}/.aws/credentials")


def _start_of(path: Path) -> str:
    """Empty unless it is a small file, as a config is. Reading a pipe would take the command's input."""
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size < _READ_BYTES:
            return path.read_text(errors="replace")
    return ""


def _secrets_in(word: str, before: str) -> list[_Secret]:
    if re.fullmatch(r"--?[\w.-]+", before) and _is_secret(before, word) and not word.startswith("--"):
        return [_Secret(before, word)]
    whole = None if re.fullmatch(r"-\w*c", before) else re.fullmatch(r"([+\w.-]+)=(.*)", word, re.DOTALL)
    if whole and _is_secret(whole[1], whole[2]):
        return [_Secret(whole[1], whole[2])]
    named = [_Secret(found["name"], found["value"].strip("\"'")) for each in _NAMED for found in each.finditer(word)]
    values = [value for found in _BY_SHAPE.finditer(f"{before} {word}") for value in found.groups()]
    shaped = [_Secret("", value) for value in values if value and value in word and not value.startswith("$")]
    return sorted([each for each in named if _is_secret(*each)] + shaped, key=lambda each: -len(each.value))


def _is_secret(name: str, value: str) -> bool:
    words = _words_of(name)
    if words in _BARE_NAMES:
        is_named = name != "PWD" and not value.isdecimal()
    else:
        is_named = bool(_SECRET_NAME.search(words) or (_AMBIGUOUS_NAME.search(words) and _CREDENTIAL.fullmatch(value)))
    if not is_named or value.lower() in _SWITCHES or re.fullmatch(r"\$(\{?[A-Z_\d]+(:.*)?\}?|\(.*)", value):
        return False
    # A key in base64 may start with a slash too.
    return not ("/" in value and (os.path.exists(value) or re.fullmatch(r"[/~.][\w./-]*\.[a-z]{2,5}", value)))  # noqa: PTH110


def _words_of(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")
