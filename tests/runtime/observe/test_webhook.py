import base64
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kiln.jobs.shutdown import Notifier
from kiln.observe.forwarding import body_for
from tests.faults.runs import Run, wait_until
from tests.runtime.commands import kiln
from tests.runtime.training import contents


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            server.login = self.headers["Authorization"]
            status, body = server.replies.pop(0) if server.replies else (200, b"ok")
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.replies, server.url = [], [], f"http://127.0.0.1:{server.server_port}/s3cret-token"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_end_of_several_ranks_is_posted_once_and_the_address_is_kept_nowhere(hook, tmp_path):
    run = Run(tmp_path, "run", "--epochs", 1, "--nproc-per-node", 2, "--notify", hook.url, "--price", "$2")
    output = run.finish()
    (post,) = hook.posts
    assert (post["status"], post["summary"]) == ("done", run.summary())
    assert "val_accuracy" in post["text"] and "cost: $" in post["text"]
    assert not [each for each in [output.encode(), *contents(run.path).values()] if b"s3cret" in each]


def test_a_stop_and_a_kill_are_posted(hook, tmp_path):
    run = Run(tmp_path, "run", "--epochs", 500, "--notify", hook.url, FAULT_STEP_SECONDS="0.05")
    for count, number in enumerate((signal.SIGTERM, signal.SIGKILL), start=1):
        with run.started() as process:
            process.wait_for_steps(2)
            process.signal_group(number)
            wait_until(lambda count=count: len(hook.posts) == count, "the post")
    assert [post["status"] for post in hook.posts] == ["stopped", "killed"]


def test_a_failure_before_training_is_posted_with_its_cause(hook, tmp_path):
    kiln("train", "--data", "nowhere", cwd=tmp_path, status=2, KILN_NOTIFY=hook.url.replace("//", "//me:p%40ss@"))
    assert [(post["status"], "nowhere" in post["cause"]) for post in hook.posts] == [("failed", True)]
    assert hook.login == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


@pytest.mark.parametrize(("reply", "words"), [((503, b""), "503"), ((200, b'{"errcode": 310000}'), "error 310000")])
def test_a_refusal_is_told_at_once_and_tried_again_behind(hook, tmp_path, capsys, reply, words):
    hook.replies.append(reply)
    Notifier(hook.url, tmp_path).ended("failed", "a bug")
    warning = capsys.readouterr().err
    assert words in warning and "s3cret" not in warning.partition("warning:")[2].partition("container")[0]
    wait_until(lambda: len(hook.posts) == 2, "the second try")


@pytest.mark.parametrize(
    ("host", "body"),
    [
        ("oapi.dingtalk.com", {"msgtype": "text", "text": {"content": "<!here>"}}),
        ("open.feishu.cn", {"msg_type": "text", "content": {"text": "<!here>"}}),
        ("discord.com", {"content": "<!here>", "allowed_mentions": {"parse": []}}),
        ("hooks.slack.com", {"text": "&lt;!here&gt;"}),
        ("notslack.com", {"text": "<!here>", "status": "done"}),
    ],
)
def test_each_chat_gets_its_own_shape(host, body):
    assert body_for(host, {"text": "<!here>", "status": "done"}) == body
