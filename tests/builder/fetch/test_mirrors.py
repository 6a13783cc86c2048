import shutil

import pytest

from tests.support.small import profile
from tests.support.web import serve

pytestmark = pytest.mark.ci

BIG = "nvidia_cublas-1.0-py3-none-any.whl"


@pytest.fixture
def locked(small):
    small("lock").ok()
    return small


def stored(small):
    return {wheel.name for wheel in small.locks().wheels.entries if small.store.has(wheel.sha256)}


EVERYTHING = {"helper", "nvidia-cublas", "tiny", "torch", "torchvision"}


def test_a_full_store_needs_no_network(locked):
    locked("fetch").ok()
    assert stored(locked) == EVERYTHING
    assert "download" not in locked("fetch", "--mirror", "nowhere").ok().err


def test_a_mirror_that_is_down_is_skipped(locked):
    assert "cannot be reached" in locked("fetch", "--mirror", "nowhere", "--mirror", "local").ok().err
    assert stored(locked) == EVERYTHING


@pytest.mark.release
def test_with_every_mirror_down_the_message_says_so(locked):
    locked("fetch", "--mirror", "nowhere").refused(1, "cannot be reached", "--mirror")


def test_an_interrupted_download_resumes(locked):
    locked.site.cut_after[BIG] = 120_000
    locked.site.requests.clear()
    locked("fetch").ok()
    assert stored(locked) == EVERYTHING
    assert [start for name, start in locked.site.requests if name == BIG] == [0, 120_000, 240_000]


@pytest.mark.release
@pytest.mark.parametrize(
    "faults",
    [{"cut_after": {BIG: 1000}, "ranges": False}, {"replaced": {BIG: b"PK wrong"}}, {"replaced": {BIG: None}}],
    ids=["truncates", "wrong file", "lacks it"],
)
def test_a_bad_mirror_is_skipped(locked, faults):
    with serve(locked.site.root, **faults) as bad:
        locked.append(profile("bad", bad.url))
        assert "trying the next mirror" in locked("fetch", "--mirror", "bad,local").ok().err
    assert stored(locked) == EVERYTHING


@pytest.mark.release
def test_mirrors_that_each_lack_a_file_complete_each_other(locked):
    locked.site.replaced[BIG] = None
    with serve(locked.site.root, replaced={"tiny-1.0-py3-none-any.whl": None}) as other:
        locked.append(profile("other", other.url))
        locked("fetch", "--mirror", "local,other").ok()
    assert stored(locked) == EVERYTHING


def test_a_republished_wheel_is_a_wrong_hash(locked):
    locked.publish("tiny", "1.0", files={"tiny/backdoor.py": ""})
    locked("fetch").refused(1, "tiny-1.0-py3-none-any.whl", "locked hash")
    assert "tiny" not in stored(locked)


def test_credentials_come_from_the_environment_and_are_never_shown(locked):
    locked.site.login = "ci:s3cret"
    locked.append(profile("private", locked.site.url.replace("//", "//ci:${TOKEN}@")))
    refused = locked("fetch", "--mirror", "private", env={"TOKEN": "wr0ng"}).refused(1)
    assert "wr0ng" not in refused.err
    locked("fetch", "--mirror", "private", env={"TOKEN": "s3cret"}).ok()
    assert stored(locked) == EVERYTHING


@pytest.mark.release
def test_system_packages_resume_after_an_interruption_and_skip_a_bad_mirror(locked):
    locked("fetch").ok()
    deb = next(entry for entry in locked.locks().system.entries if entry.name == "tini")
    served = locked.site.root / {"apt": "debian", "apt_security": "security"}[deb.archive] / deb.path
    served.parent.mkdir(parents=True)
    shutil.copyfile(locked.store.path(deb.sha256), served)
    locked.store.path(deb.sha256).unlink()
    locked.site.cut_after[served.name] = deb.size * 2 // 3
    with serve(locked.site.root, replaced={served.name: bytes(deb.size)}) as bad:
        locked.append(profile("bad", bad.url))
        locked("fetch", "--mirror", "bad").refused(1, "locked hash")
        locked.site.login = "ci:s3cret"
        locked.append(profile("private", locked.site.url.replace("//", "//ci:${TOKEN}@")))
        locked("fetch", "--mirror", "nowhere,bad,private", env={"TOKEN": "s3cret"}).ok()
    assert locked.store.has(deb.sha256)
    assert [start > 0 for name, start in locked.site.requests if name == served.name] == [False, True]


@pytest.mark.release
def test_an_unknown_profile(small):
    small("fetch", "--mirror", "aliyum").refused(2, "aliyum", "aliyun, tsinghua")


@pytest.mark.release
def test_a_dropped_package_whose_name_says_certificate_is_missing_and_not_untrusted(locked):
    deb = next(entry for entry in locked.locks().system.entries if entry.name == "ca-certificates")
    locked.store.path(deb.sha256).unlink()
    refused = locked("fetch", "--locked").refused(1, "is unavailable", "--upgrade-package ca-certificates")
    assert "not trusted" not in refused.err
    # Without --locked it falls back to the current packages, of which this mirror has no list.
    assert "as off-lock" in locked("fetch").err
