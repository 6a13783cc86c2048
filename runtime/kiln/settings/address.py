"""Addresses in object storage and on the Hugging Face hub."""

import re
from urllib.parse import unquote

_ON_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[\w.%-]+))?(?:/([^?\x00-\x1f]+))?", re.ASCII)


class Address(str):
    """s3://BUCKET/KEY, with no slash at its end."""

    @classmethod
    def parse(cls, text: str) -> "Address":
        # s3fs would take `?versionId=` for a version.
        found = re.fullmatch(r"(?i:s3)://([A-Za-z0-9][\w.-]*)(/[^?\x00-\x1f]*)?", text, re.ASCII)
        if not found or {".", ".."} & set(parts := list(filter(None, (found[2] or "").split("/")))):
            raise ValueError(text)
        return cls("/".join([f"s3://{found[1]}", *parts]))

    @property
    def path(self) -> str:
        return self.removeprefix("s3://")

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]


class HubAddress(Address):
    """hf://datasets/OWNER/NAME[@REVISION][/PATH], as pandas and Datasets write it."""

    @classmethod
    def parse(cls, text: str) -> "HubAddress":
        found = _ON_HUB.fullmatch(text.rstrip("/"))
        if not found or {"", ".", ".."} & set(found[0].split("/")[2:]):
            raise ValueError(text)
        return cls(found[0])

    @property
    def parts(self) -> tuple[str, str, str]:
        """The repository, the revision, and the path within it."""
        found = _ON_HUB.fullmatch(self)
        assert found
        return found[1], unquote(found[2] or "main"), found[3] or ""
