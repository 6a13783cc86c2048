"""`kiln export --hub`, against a server on loopback that speaks the Hub's protocol for commits and LFS."""

import base64
import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import yaml

from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.runtime.chat import chat_model, write_chats
from tests.runtime.inference.runs import image_run, kiln, text_run
from tests.runtime.tasks.hubs import refusing_address, use_hub  # noqa: F401
from tests.runtime.training import CPU

TOKEN = "hf_" + "aB3" * 12


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received += self.path.encode() + body
        status, content = self.route(self.path.partition("?")[0], body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("X-Error-Code", "RepoNotFound" * (status == 404))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, path, body):
        hub = self.server
        if self.command == "PUT":
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, b""
        if self.command == "POST" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid username or password."}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name, status = f"{asked['organization'] or 'me'}/{asked['name']}", 409
            if name not in hub.repositories:
                is_private = asked.get("private", asked.get("visibility") == "private")
                hub.repositories[name], status = {"private": is_private, "files": {".gitattributes": b"*"}}, 200
            return status, {"url": f"{hub.url}/{name}"}
        name, action = re.fullmatch(r"(?:/api/models)?/([\w-]+/[\w-]+)(.*)", path).groups()
        if name not in hub.repositories:
            return 404, {}
        files = hub.repositories[name]["files"]
        if action.startswith("/resolve/"):
            return 200, files[action.split("/", 3)[3]]
        if action == "/preupload/main":
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            return 200, {"files": [{"path": it, "uploadMode": modes[it], "shouldIgnore": False} for it in names]}
        if action == ".git/info/lfs/objects/batch":
            upload = {"actions": {"upload": {"href": f"{hub.url}/blobs"}}}
            return 200, {"objects": [each | upload for each in json.loads(body)["objects"]]}
        if action == "/commit/main":
            for line in map(json.loads, body.splitlines()[1:]):
                if (value := line["value"]) and line["key"] == "deletedFile":
                    del files[value["path"]]
                else:
                    files[value["path"]] = hub.blobs.get(value.get("oid")) or base64.b64decode(value["content"])
            return 200, {"commitUrl": f"{hub.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}
        siblings, tags = [{"rfilename": file} for file in files], metadata_of(files).get("tags", [])
        return 200, {"id": name, "private": hub.repositories[name]["private"], "siblings": siblings, "tags": tags}

    def log_message(self, *arguments):
        pass


def metadata_of(files):
    return yaml.safe_load(files["README.md"].split(b"---\n")[1]) if "README.md" in files else {}


@pytest.fixture
def hub(use_hub, monkeypatch):  # noqa: F811
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.repositories, httpd.blobs, httpd.received = {}, {}, b""
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        use_hub(httpd.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()


def predicted(capsys, *arguments):
    status, out, err = kiln(capsys, "predict", *arguments, "--device=cpu", "--json")
    assert status == 0, err
    return json.loads(out)


def test_a_run_is_uploaded_privately_with_nothing_of_this_machine(hub, tmp_path, capsys):
    base, run = tmp_path / "base", tmp_path / "run"
    chat_model(base)
    hub.repositories["someone/base"] = {"private": False, "files": {it.name: it.read_bytes() for it in base.iterdir()}}
    data, arguments = write_chats(tmp_path / "patients.jsonl", 10), ("Why?", "--max-new-tokens=5")
    settings = Settings(data=data, model="someone/base", lora=True, merge=False, lr=0.1, max_steps=2, out=run)
    summary = fit(*open_task(settings), CPU)
    (run / ".env").write_text("PASSWORD=hunter2")

    status, out, err = kiln(capsys, "export", run, "--hub", "mine", "--json")
    assert status == 0, err
    files, done = hub.repositories["me/mine"]["files"], json.loads(out)
    assert (done["url"], done["private"], hub.repositories["me/mine"]["private"]) == (f"{hub.url}/me/mine", True, True)
    tokenizer = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"}
    shared = {".gitattributes", "README.md", "model.json", *tokenizer}
    assert set(files) == {*shared, "adapter_config.json", "adapter_model.safetensors", "kiln-base.json"}
    assert (metadata_of(files)["base_model"], metadata_of(files)["library_name"]) == ("someone/base", "peft")
    assert f"| `val_loss` | {summary['val_loss']:.4g} |" in files["README.md"].decode()
    everything = b"".join(files.values()) + hub.received
    assert not [text for text in (str(tmp_path), "patients", "hunter2", TOKEN) if text.encode() in everything]
    assert predicted(capsys, "me/mine", *arguments) == predicted(capsys, run, *arguments)

    assert kiln(capsys, "merge", run, "--out", tmp_path / "merged")[0] == 0
    assert kiln(capsys, "export", tmp_path / "merged", "--hub", "me/mine")[0] == 0
    assert set(files) | shared == {*shared, "config.json", "model.safetensors"}
    assert str(tmp_path).encode() not in b"".join(files.values())


@pytest.mark.ci
@pytest.mark.parametrize("merge", [True, False])
def test_a_local_base_model_is_never_named(merge, hub, tmp_path, capsys):
    base, data, run = chat_model(tmp_path / "base"), write_chats(tmp_path / "d.jsonl", 10), tmp_path / "run"
    fit(*open_task(Settings(data=data, model=base, lora=True, merge=merge, max_steps=1, out=run)), CPU)
    status, _, err = kiln(capsys, "export", run, "--hub", "me/mine")
    assert (status, "kiln merge" in err) == ((0, False) if merge else (2, True))
    assert ("me/mine" in hub.repositories) is merge
    uploaded = b"".join(content for each in hub.repositories.values() for content in each["files"].values())
    assert str(tmp_path).encode() not in uploaded + hub.received


@pytest.mark.parametrize("kind", ["text", "images"])
def test_a_classifier_predicts_the_same_by_its_name(kind, hub, tmp_path, image_folder, capsys):
    run = text_run(tmp_path / "run", "text-classification") if kind == "text" else image_run(tmp_path / "run")
    (run / "settings.json").write_text('{"model": "models/secret-project"}')
    given = "a b " * 12 if kind == "text" else image_folder / "red/0.png"
    expected = predicted(capsys, run, given)
    assert kiln(capsys, "export", run, "--hub", "me/mine", "--public")[1].endswith("which is public\n")
    shutil.rmtree(run)
    assert predicted(capsys, "me/mine", given) == expected
    assert b"secret-project" not in b"".join(hub.repositories["me/mine"]["files"].values())


def test_what_could_leak_or_overwrite_is_refused(hub, tmp_path, capsys, monkeypatch, use_hub, refusing_address):  # noqa: F811
    def refusal(name="me/mine", status=2):
        found, _, err = kiln(capsys, "export", run, "--hub", name)
        assert (found, "Traceback" in err) == (status, False)
        return err

    run = text_run(tmp_path / "run", "text-classification")
    hub.repositories |= {"me/open": {"private": False, "files": {}}, "me/used": {"private": True, "files": {"a": b""}}}
    assert "is public" in refusal("me/open")
    assert "did not upload" in refusal("me/used")
    assert "not a repository's name" in refusal("a/b/c")
    (run / "chat_template.jinja").write_text(f"Use the key {TOKEN}.")
    assert "chat_template.jinja holds a secret" in refusal()
    (run / "chat_template.jinja").unlink()
    monkeypatch.setenv("HF_TOKEN", "expired")
    assert "HF_TOKEN" in refusal()
    assert (set(hub.repositories), hub.blobs) == ({"me/open", "me/used"}, {})

    before = hub.received
    monkeypatch.setattr("kiln.inference.publish._MIRRORS", {hub.url.removeprefix("http://")})
    assert ("a mirror for downloads" in refusal(), hub.received) == (True, before)
    use_hub(f"http://{refusing_address}")
    assert "cannot upload" in refusal(status=1)
