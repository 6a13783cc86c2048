"""Mirror profiles: a lock says which files to download, and a profile says from where."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from torchkiln.errors import InputError
from torchkiln.matrix.table import Table, matching

Url = Annotated[str, matching(r"((https?|file)://|\$\{)\S+", "an http, https or file URL")]
Archive = Literal["apt", "apt_security", "ubuntu"]
Service = Archive | Literal["pip", "conda", "models"]


class Mirror(Table):
    """A key that is left out means the client's own default, or the machine's configuration."""

    pip: Url | None = None
    """The Python package index."""
    apt: Url | None = None
    """Debian's package archive."""
    apt_security: Url | None = None
    """Debian's security archive."""
    ubuntu: Url | None = None
    """Ubuntu's package archive, for an Ubuntu base image."""
    apt_snapshot: tuple[Url, ...] = ()
    """Snapshot archives of old system packages, tried when the other archives cannot provide a file."""
    conda: Url | None = None
    """The conda-forge channel."""
    torch: Url | None = None
    """PyTorch's CUDA builds. `{cuda}` stands for `cu118` and the like."""
    torch_flat: bool = False
    """Whether `torch` is a flat page of links instead of an index."""
    models: Url | None = None
    """A mirror of the Hugging Face Hub, used as `HF_ENDPOINT`."""


PYTORCH_INDEX = "https://download.pytorch.org/whl/{cuda}"
_DEFAULT = "default"
BUILT_IN_MIRRORS = {
    _DEFAULT: Mirror(),
    "aliyun": Mirror(
        pip="https://mirrors.aliyun.com/pypi/simple",
        apt="https://mirrors.aliyun.com/debian",
        apt_security="https://mirrors.aliyun.com/debian-security",
        ubuntu="https://mirrors.aliyun.com/ubuntu",
        conda="https://mirrors.tuna.tsinghua.edu.cn/anaconda/cloud/conda-forge",  # Aliyun has none confirmed
        torch="https://mirrors.aliyun.com/pytorch-wheels/{cuda}/",
        torch_flat=True,
        models="https://hf-mirror.com",
    ),
    "tsinghua": Mirror(
        pip="https://pypi.tuna.tsinghua.edu.cn/simple",
        apt="https://mirrors.tuna.tsinghua.edu.cn/debian",
        apt_security="https://mirrors.tuna.tsinghua.edu.cn/debian-security",
        ubuntu="https://mirrors.tuna.tsinghua.edu.cn/ubuntu",
        conda="https://mirrors.tuna.tsinghua.edu.cn/anaconda/cloud/conda-forge",
        torch="https://mirrors.nju.edu.cn/pytorch/whl/{cuda}",  # Tsinghua has none
        models="https://hf-mirror.com",
    ),
}


@dataclass(frozen=True)
class Mirrors:
    """The profiles to try, in order."""

    profiles: tuple[Mirror, ...]

    @classmethod
    def named(cls, names: Iterable[str], known: Mapping[str, Mirror]) -> "Mirrors":
        wanted = split_names(map(str.lower, names)) or [_DEFAULT]
        for name in wanted:
            if name not in known:
                raise InputError(
                    f"there is no mirror profile {name!r}.",
                    f"use one of {', '.join(known)}, or add [mirrors.NAME] to the matrix.",
                )
        return cls(tuple(known[name] for name in wanted))

    def addresses(self, service: Service) -> list[str | None]:
        """Where to ask for `service`; None is the client's default."""
        found = (getattr(profile, service) for profile in self.profiles)
        return list(dict.fromkeys(url and expand_variables(url) for url in found))

    def snapshots(self) -> list[str]:
        return list(dict.fromkeys(expand_variables(url) for profile in self.profiles for url in profile.apt_snapshot))


def expand_variables(url: str) -> str:
    """Fill in `${NAME}`, so that credentials need not be committed."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"a URL needs the variable {match[1]}, which is not set.", f"export {match[1]}.")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", value, url)


def split_names(values: Iterable[str] | None) -> list[str]:
    """The values of a repeatable option, each of which may itself be a list with commas or spaces."""
    return list(dict.fromkeys(word for value in values or () for word in re.findall(r"[^\s,，]+", value)))
