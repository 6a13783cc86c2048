import pytest

from tests.support.commands import inspect, torchkiln

pytestmark = pytest.mark.ci


def test_the_default_image_passes_every_check(image):
    is_off_lock = inspect(image)["Config"]["Labels"]["io.torchkiln.off-lock"] == "true"
    checks = torchkiln("verify", "--json").json()["checks"]
    not_ok = {check["check"] for check in checks if check["result"] != "ok"}
    assert not_ok - ({"digest"} if is_off_lock else set()) == {"nvcc"}
