import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.commands import CHECKOUT, call
from torchkiln.clients import apt, conda
from torchkiln.errors import InputError
from torchkiln.lock.requests import collect_locks
from torchkiln.lockfile import Deb, Lock, Wheel, read_lock, write_lock
from torchkiln.matrix.project import Project

names = st.from_regex(r"[a-z][a-z0-9]{0,8}(-[a-z0-9]{1,4})?", fullmatch=True)
hashes = st.binary(min_size=32, max_size=32).map(bytes.hex)
sizes = st.integers(0, 10**10)
wheels = st.builds(
    lambda name, version, size, sha256: Wheel(
        name, version, f"{name.replace('-', '_')}-{version}-py3-none-any.whl", size, sha256
    ),
    names,
    st.sampled_from(["1.0", "2.7.1+cu118", "0.0.1b3", "1!2.0.post1"]),
    sizes,
    hashes,
)
debs = st.builds(
    Deb,
    st.sampled_from(["g++", "libstdc++-12-dev", "libdb5.3", "tini"]),
    st.sampled_from(["4:12.2.0-3", "1.0~rc1+dfsg-1+deb12u1"]),
    st.just("pool/main/g/gcc/g++_12.2.0~1_amd64.deb"),
    sizes,
    hashes,
    st.sampled_from(["apt", "apt_security", "ubuntu"]),
    st.booleans(),
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from([wheels, debs]).flatmap(lambda kind: st.lists(kind, min_size=1, unique_by=lambda e: e.name)))
def test_a_lock_reads_back_as_it_was_written(tmp_path_factory, entries):
    path = tmp_path_factory.mktemp("lock") / "lock.txt"
    lock = Lock("abc", tuple(sorted(entries, key=lambda entry: entry.name)), {"glibc": "2.36"})
    write_lock(path, lock)
    assert read_lock(path, type(entries[0])) == lock
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_lock(path, type(entries[0])) == lock


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a==1.0", "<<<<<<< HEAD\na==1.0", "cannot read '<<<<<<< HEAD'"),
        ("a==1.0", "a==2.0", "a==2.0 is not the file named below it"),
        ("0" * 64, "0" * 63, "damaged"),
        ("# inputs: abc\n", "", "header is missing"),
        ("format: 1", "format: 2", "upgrade torchkiln"),
    ],
)
def test_a_damaged_lock_is_refused(tmp_path, old, new, message):
    path = tmp_path / "lock.txt"
    write_lock(path, Lock("abc", (Wheel("a", "1.0", "a-1.0-py3-none-any.whl", 1, "0" * 64),)))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_lock(path, Wheel)


PROJECT = Project.load(CHECKOUT)


@pytest.mark.parametrize("cell", [c for c in PROJECT.matrix.cells if c.index == "pypi"], ids=lambda cell: cell.name)
def test_the_committed_locks_are_current(cell):
    for platform in cell.platforms:
        for flavor in PROJECT.matrix.flavors:
            assert f"torch=={cell.torch}" in collect_locks(PROJECT, cell, flavor, platform).flavor_wheels.pins


def test_no_file_names_a_default_host():
    """The hosts are asked of the clients, since this file may not name them either."""
    # In a child, since importing pip breaks setuptools, and with it torch.compile, for the rest of a process.
    ask_pip = "from pip._internal.models.index import PyPI; print(PyPI.url, '//' + PyPI.file_storage_domain)"
    addresses = [*call(sys.executable, "-c", ask_pip).ok().out.split(), conda._channel(None).base_url]
    addresses += filter(None, [apt.Distribution.of_folder(CHECKOUT.parents[-1]).address("apt")])
    hosts = {host for address in addresses for host in re.findall(r"//([\w.-]+)", address) if "mirrors." not in host}
    assert len(hosts) >= 3
    found = call("git", "grep", "-lF", *(f"-e{host}" for host in hosts), cwd=CHECKOUT)
    assert (found.status, found.out) == (1, "")
