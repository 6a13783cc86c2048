import pytest

from tests.support.small import NEW

pytestmark = pytest.mark.ci


def test_python_is_locked_by_hash_with_no_address_and_fetched(small):
    small.edit('python = "3.12"', 'python = "3.13"')
    small.serve_conda(python=["3.13.1", "3.13.2", "3.14.0"])
    small("fetch", NEW).ok()
    (python,) = small.locks().python.entries
    assert (python.pin, python.path.endswith("/python-3.13.2-0.conda")) == ("python==3.13.2", True)
    assert small.store.path(python.sha256).read_bytes() == (small.site.root / "conda" / python.path).read_bytes()


@pytest.mark.release
def test_a_wrong_package_is_deleted(small):
    small.edit('python = "3.12"', 'python = "3.13"')
    small.serve_conda(python=["3.13.2"])
    small.site.replaced["python-3.13.2-0.conda"] = b"something else"
    small("fetch", NEW).refused(1, "python-3.13.2-0.conda", "locked hash")
    assert not small.store.has(small.locks().python.entries[0].sha256)


@pytest.mark.release
def test_a_python_that_does_not_exist(small):
    small.edit('python = "3.12"', 'python = "3.99"')
    small.serve_conda(python=["3.13.2"])
    small("lock").refused(1, "python=3.99")
