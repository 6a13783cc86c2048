"""Tiny real wheels, and pages that list them."""

import base64
import hashlib
import zipfile
from urllib.parse import quote

from packaging.utils import parse_wheel_filename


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


def write_pages(folder, *, hashes=True):
    """Make the wheels in `folder` both a flat page, at its top, and an index, at `simple/`."""
    wheels = sorted(folder.glob("*.whl"))

    def page(path, listed, prefix):
        links = []
        for wheel in listed:
            fragment = f"#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}" if hashes else ""
            links.append(f'<a href="{prefix}{quote(wheel.name)}{fragment}">{wheel.name}</a>')
        path.mkdir(parents=True, exist_ok=True)
        (path / "index.html").write_text(f"<!DOCTYPE html><html><body>{'<br>'.join(links)}</body></html>")

    page(folder, wheels, "")
    for name in {parse_wheel_filename(wheel.name)[0] for wheel in wheels}:
        page(folder / "simple" / name, [w for w in wheels if parse_wheel_filename(w.name)[0] == name], "../../")
