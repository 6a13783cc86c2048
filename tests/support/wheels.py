"""Tiny real wheels, and pages that list them."""

import base64
import hashlib
import io
import tarfile
import zipfile
from urllib.parse import quote

from packaging.utils import parse_sdist_filename, parse_wheel_filename

# A build backend that needs nothing, and hands over a wheel that lies beside it.
HANDS_OVER = {
    "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "backend.py": "import glob, shutil\n"
    "def build_wheel(to, config_settings=None, metadata_directory=None):\n"
    "    return shutil.copy(*glob.glob('*.whl'), to).rpartition('/')[2]\n",
}


def make_wheel(folder, name, version, *, requires=(), files=None, tag="py3-none-any", scripts=None):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    contents = {f"{module}/__init__.py": f"__version__ = {version!r}\n", **(files or {})}
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    contents[f"{info}/METADATA"] = "\n".join([*metadata, *(f"Requires-Dist: {text}" for text in requires), ""])
    contents[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n"
    if scripts:
        contents[f"{info}/entry_points.txt"] = "[console_scripts]\n" + "".join(f"{k}={v}\n" for k, v in scripts.items())
    contents = {path: data if isinstance(data, bytes) else data.encode() for path, data in contents.items()}
    record = [
        f"{path},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}"
        for path, data in contents.items()
    ]
    contents[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{module}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for inner, data in contents.items():
            wheel.writestr(zipfile.ZipInfo(inner, (2020, 1, 1, 0, 0, 0)), data)
    return path


def make_sdist(folder, name, version, files):
    top = f"{name.replace('-', '_')}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(folder / f"{top}.tar.gz", "w:gz") as archive:
        for inner, content in files.items():
            data = content if isinstance(content, bytes) else content.encode()
            member = tarfile.TarInfo(f"{top}/{inner}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return folder / f"{top}.tar.gz"


def _package_of(file):
    return (parse_wheel_filename if file.suffix == ".whl" else parse_sdist_filename)(file.name)[0]


def write_pages(folder, *, hashes=True):
    """Make the wheels and sources in `folder` both a flat page, at its top, and an index, at `simple/`."""
    wheels = sorted([*folder.glob("*.whl"), *folder.glob("*.tar.gz")])

    def page(path, listed, prefix):
        links = []
        for wheel in listed:
            fragment = f"#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}" if hashes else ""
            links.append(f'<a href="{prefix}{quote(wheel.name)}{fragment}">{wheel.name}</a>')
        path.mkdir(parents=True, exist_ok=True)
        (path / "index.html").write_text(f"<!DOCTYPE html><html><body>{'<br>'.join(links)}</body></html>")

    page(folder, wheels, "")
    for name in set(map(_package_of, wheels)):
        page(folder / "simple" / name, [w for w in wheels if _package_of(w) == name], "../../")
