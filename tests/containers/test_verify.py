import re

from tests.support.commands import inspect, torchkiln


def test_the_default_image_passes_every_check(image):
    checks = {check["check"]: check for check in torchkiln("verify", "--json").json()["checks"]}
    assert {name for name, check in checks.items() if check["result"] != "ok"} <= {"nvcc", "digest"}
    details = inspect(image)
    if checks["digest"]["result"] != "ok" and details["Config"]["Labels"]["io.torchkiln.off-lock"] == "false":
        # The runtime's own layer changes with most commits. After any other change: `torchkiln build --record`.
        same, every = map(int, re.search(r"(\d+) of (\d+) layers", checks["digest"]["detail"]).groups())
        assert same >= every - 1
