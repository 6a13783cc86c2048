"""Addresses in object storage."""

import re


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
