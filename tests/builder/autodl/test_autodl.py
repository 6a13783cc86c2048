import os
import signal
import subprocess
import sys
import time

import pytest

from tests.builder.autodl.service import PASSWORD, TOKEN, serve
from tests.support.commands import CHECKOUT, hear_ctrl_c, torchkiln

UP = ("up", "--name", "mine", "--image", "image-1", "--interval", 0.02)


@pytest.fixture
def service(monkeypatch, tmp_path):
    with serve() as service:
        monkeypatch.setenv("AUTODL_API_URL", service.url)
        monkeypatch.setenv("AUTODL_TOKEN", TOKEN)
        monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path))
        for number in range(4):  # so that ours is on the third page
            service.add(f"other {number}", "shutdown")
        yield service


def autodl(*arguments, **options):
    result = torchkiln("autodl", *arguments, **options)
    assert TOKEN not in result.out + result.err and PASSWORD not in result.out + result.err
    return result


def mine(service):
    return [(each["gpu"], each["status"]) for each in service.instances if each["name"] == "mine"]


def test_the_whole_life_cycle_of_an_instance(service):
    service.free = set()
    service.after["create"] = lambda: len(service.bodies("create")) == 5 and service.free.update({"4090D", "h800"})
    flags = "--gpu", "h800, 4090D", "--region", "westDC2", "--cuda", "12.8", "--command", "echo '$x'", "--json"
    result = autodl(*UP, *flags, stdin="y\n")
    assert (result.json()["price"], result.json()["ssh_command"]) == (1.98, "ssh -p 2222 root@host.invalid")
    assert result.err.count("no GPU is free") == 2 and mine(service) == [("4090D", "running")]
    assert [body["gpu_spec_uuid"] for body in service.bodies("create")] == ["h800", "4090D"] * 3
    asked = service.bodies("create")[-1]
    assert (asked["data_center_list"], asked["cuda_v_from"], asked["start_command"]) == (["westDC2"], 128, "echo '$x'")
    assert "is running" in autodl(*UP, "--gpu", "h800").ok().out
    assert [each["name"] for each in autodl("list", "--json").json()][-2:] == ["other 3", "mine"]
    autodl("down", "mine").ok()
    assert mine(service) == [("4090D", "shutdown")]
    autodl("up", "--name", "mine", "--interval", 0.02, "--yes").ok()
    assert "image-new" in autodl("save-image", "mine", "my image", "--yes").ok().out
    assert autodl("images", "--json").json()[0]["name"] == "my image"
    autodl("release", "mine", stdin="\n").refused(1, "nothing was done")
    assert mine(service) == [("4090D", "shutdown")]
    autodl("release", "mine", stdin="yes\n").ok()
    assert mine(service) == []


def test_nothing_is_rented_without_confirmation_or_after_the_timeout(service):
    autodl(*UP, "--gpu", "4090D").refused(1, "--yes")
    assert not service.bodies("create")
    result = autodl(*UP, "--gpu", "5090-p", "--timeout", 0.1, "--yes").refused(1, "nothing was rented")
    assert "billing" not in result.err


@pytest.mark.parametrize("lost", [["create"], ["create", "list", "list", "status", "snapshot"]])
def test_a_lost_reply_makes_no_second_instance(service, lost):
    service.lost_replies = lost
    autodl(*UP, "--gpu", "4090D,h800", "--yes").ok()
    assert mine(service) == [("4090D", "running")] and len(service.bodies("create")) == 1


def test_a_request_that_may_still_arrive_is_not_made_again(service, tmp_path):
    service.lost_requests = ["create"]
    assert "may have been created" in autodl(*UP, "--gpu", "4090D,h800", "--yes").refused(1, "same command").err
    autodl(*UP, "--gpu", "4090D", "--timeout", 0.1, "--yes").refused(1, "may still appear")
    assert len(service.bodies("create")) == 1
    os.utime(next(tmp_path.rglob("*.asked")), (0, time.time() - 301))
    autodl(*UP, "--gpu", "4090D", "--yes").ok()
    autodl("release", "mine", "--yes").ok()
    autodl(*UP, "--gpu", "4090D", "--timeout", 0, "--yes").ok()
    assert mine(service) == [("4090D", "running")]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_instance_that_is_listed_late_after_an_interrupt_is_waited_for(service, number):
    late = []
    service.after["create"] = lambda: (
        late.append(service.instances.pop()),
        process.send_signal(number),
        process.wait(),
    )
    command = [sys.executable, CHECKOUT / "build.py", "autodl", *map(str, UP), "--gpu", "4090D", "--yes"]
    with subprocess.Popen(command, preexec_fn=hear_ctrl_c) as process:
        process.wait()
    service.calls.clear()
    service.after = {"list": lambda: len(service.bodies("list")) == 10 and service.instances.extend(late)}
    assert "may still appear" in autodl(*UP, "--gpu", "4090D", "--yes").ok().err
    assert mine(service) == [("4090D", "running")] and not service.bodies("create")


def test_an_outage_is_not_reported_as_no_free_gpu(service):
    service.after["balance"] = lambda: service.lost_requests.extend(["list"] * 99)
    result = autodl(*UP, "--gpu", "4090D", "--timeout", 0.5, "--yes").refused(1, "did not respond", "check the network")
    assert "no GPU" not in result.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_warns_that_an_instance_may_be_billing(service, number):
    service.after["create"] = lambda: (process.send_signal(number), process.wait())
    command = [sys.executable, CHECKOUT / "build.py", "autodl", *map(str, UP), "--gpu", "4090D", "--yes"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as process:
        assert "'mine' may have been created, and be billing" in process.stderr.read()
    autodl(*UP, "--gpu", "4090D", "--yes").ok()
    assert mine(service) == [("4090D", "running")]


def test_an_instance_over_max_price_is_powered_off(service):
    service.lost_replies = ["power_off"]
    autodl(*UP, "--gpu", "h800", "--max-price", 5, "--yes").refused(1, "¥8.88 an hour", "powered off")
    autodl(*UP, "--max-price", 5, "--yes").refused(1, "¥8.88 an hour", "stays off")
    assert not service.bodies("power_on")
    assert mine(service) == [("h800", "shutdown")]


def test_a_running_instance_is_powered_off_only_after_asking(service):
    service.add("mine", "running", "h800")
    autodl("up", "--name", "mine", "--max-price", 5).refused(1, "nothing was done")
    service.add("new", "starting")
    autodl("save-image", "new", "image").refused(1, "nothing was done")
    assert not service.bodies("power_off")


@pytest.mark.parametrize(
    ("number", "gpu", "left"), [(1, "h800", "shutdown"), (1, "4090D", "running"), (9, "h800", "starting")]
)
def test_after_a_lost_terminal_or_a_kill_the_next_command_warns(service, number, gpu, left):
    service.after["create"] = lambda: process.send_signal(number)
    command = [sys.executable, CHECKOUT / "build.py", "autodl", *map(str, UP), "--gpu", gpu, "--max-price=5", "--yes"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as process:
        process.wait()
    assert mine(service) == [(gpu, left)]
    assert ("was interrupted" in autodl("stock", "--region", "westDC2").ok().err) == (left != "shutdown")
    assert not autodl("list").ok().err


def test_the_wait_survives_a_hangup_under_nohup_and_an_outage(service):
    def later():
        service.lost_requests, service.free, service.after = ["list"] * 7, {"4090D"}, {}
        process.send_signal(signal.SIGHUP)

    service.free, service.after["create"] = set(), later
    command = ["nohup", sys.executable, CHECKOUT / "build.py", "autodl", *map(str, UP), "--gpu", "4090D", "--yes"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        assert process.wait() == 0
    assert mine(service) == [("4090D", "running")]


def test_an_instance_that_fails_to_start_is_not_waited_for_and_can_be_released(service):
    service.after["create"] = lambda: service.instances[-1].update(status="create_failed")
    autodl(*UP, "--gpu", "4090D", "--yes").refused(1, "has become create_failed")
    autodl("release", "mine", "--yes").ok()
    assert mine(service) == []


def test_a_bad_token_or_an_empty_balance_is_not_retried(service):
    result = autodl(*UP, "--gpu", "4090D", "--yes", env={"AUTODL_TOKEN": "wr0ng"}).refused(2, "AUTODL_TOKEN")
    assert len(service.calls) == 1 and "wr0ng" not in result.err
    service.balance = 0
    autodl(*UP, "--gpu", "4090D", "--yes").refused(2, "balance")
    assert not service.bodies("create")


def test_ssh_execs_the_client_without_the_token(service, tmp_path):
    (tmp_path / "ssh").write_text('#!/bin/sh\necho "$@" "$AUTODL_TOKEN"')  # a fake client
    (tmp_path / "ssh").chmod(0o755)
    service.add("mine", "running")
    output = autodl("ssh", "mine", "--", "ls", "-l", env={"PATH": str(tmp_path)}).ok().out
    assert output.split() == ["-p", "2222", "--", "root@host.invalid", "ls", "-l"]
    autodl("ssh", "other 1").refused(2, "is shutdown")


def test_stock_and_names(service):
    rows = autodl("stock", "--region", "westDC2,foshanDC1", "--json").json()
    assert [(row["region"], row["idle"]) for row in rows] == [("westDC2", 7), ("foshanDC1", 9)]
    service.add("other 0", "running")
    autodl("down", "other 0").refused(2, "2 instances")
    autodl("down", "nobody").refused(2, "no instance")


def test_down_retries_a_busy_service(service):
    service.add("mine", "running")
    service.refusals = [("list", "ServerBusy"), ("power_off", "ServerBusy")]
    autodl("down", "mine").ok()
    assert (mine(service), service.refusals) == ([("4090D", "shutdown")], [])


def test_a_down_that_fails_warns_of_billing(service):
    service.add("mine", "running")
    autodl("down", "mine", env={"AUTODL_TOKEN": "expired"}).refused(2, "MAY STILL BE ON, AND BILLING", "token")
    service.refusals = [("power_off", "AuthorizeFailed")]
    autodl("down", "mine").refused(2, "MAY STILL BE ON, AND BILLING", "AutoDL's site")
