from tests.support.commands import torchkiln


def test_the_default_image_passes_every_check(image):
    report = torchkiln("verify", "--json").json()
    assert {check["result"] for check in report["checks"]} == {"ok"}
