"""Each start records its image, its code and its packages."""

import json
import subprocess

import pytest

from kiln.rundir import provenance
from kiln.rundir.provenance import changes_since_last_start, describe_environment, rows_of


def git(*words):
    return subprocess.check_output(["git", "-c", "user.name=t", "-c", "user.email=t@t", *words], text=True).strip()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", ".env"):
        (tmp_path / name).write_text("lr = 1\n")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(*words)
    return tmp_path


def test_the_diff_gives_the_code_back_and_a_resume_says_what_changed(repository):
    first = describe_environment((), None)
    (repository / "events.jsonl").write_text(json.dumps({"event": "start", "environment": first}) + "\n")
    assert changes_since_last_start(repository / "events.jsonl", first) == []
    (repository / "train.py").write_text("lr = 2\n")
    now = describe_environment((), None)
    (note,) = changes_since_last_start(repository / "events.jsonl", now | {"packages": now["packages"] | {"new": "1"}})
    assert "uncommitted changes none -> train.py" in note.message and "new none -> 1" in note.message
    git("checkout", "train.py")
    subprocess.run(["git", "apply"], input=now["git"]["diff"], text=True, check=True)
    assert (now["git"]["commit"], (repository / "train.py").read_text()) == (git("rev-parse", "HEAD"), "lr = 2\n")


def test_secrets_stay_out_of_the_diff(repository):
    (repository / ".env").write_text("ANYTHING=glaze-recipe\n")
    (repository / "train.py").write_text('password = "hunter2hunter2"\nlogin("hf_' + "a1B" * 12 + '")\n')
    found = describe_environment((), None)["git"]
    assert not [word for word in ("glaze", "hunter2", "a1Ba1B") if word in found["diff"]]
    assert ("train.py" in found["diff"], found["diff_is_whole"]) == (True, False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.py", 'os.environ["WANDB_API_KEY"] = "{}"'),
        ("train.py", "os.environ.setdefault('AWS_SECRET_ACCESS_KEY', '{}')"),
        ("train.py", 'API_KEY: str = "{}"'),
        ("train.py", 'parser.add_argument("--api-key", type=str, default="{}")'),
        ("train.py", 'wandb.login(\n    key="{}",\n)'),
        ("train.py", 'os.system("wandb login {}")'),
        ("train.py", 'CONFIG = """\napi_key: {}\n"""'),
        ("train.py", 'api_key = os.getenv("KEY") or "{}"'),
        ("train.ipynb", r'"wandb.login(key=\"{}\")\n",'),
        ("Dockerfile", "ENV WANDB_API_KEY {}"),
        ("job.yaml", "- name: WANDB_API_KEY\n  value: {}"),
        ("secrets.yaml", "a: 1\nb: 2\nwandb: {}"),
        ("config.yaml", "token: {}"),
        ("server.key", "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----"),
    ],
)
def test_a_key_is_found_as_code_spells_it(repository, name, text):
    (repository / name).write_text(text.format("0a1b2c3d" * 5) + "\n")
    git("add", name)
    assert "0a1b2c3d" not in describe_environment((), None)["git"]["diff"]


def test_code_that_only_names_a_key_is_kept_whole(repository):
    code = (
        'sorted(rows, key=lambda row: row.loss)\nload(token=args.token, key="loss")\napi_key = os.environ["API_KEY"]\n'
    )
    code += f'Wav2Vec2ForSequenceClassification.load(token=True, revision="{"0a1b" * 10}")\n'
    (repository / "train.py").write_text(code)
    (repository / "config.yaml").write_text("key: image\n")
    git("add", "config.yaml")
    assert describe_environment((), None)["git"]["diff_is_whole"]


def test_an_encrypted_file_stays_encrypted(repository):
    (repository / ".git/info/attributes").write_text("train.py diff=crypt\n")
    git("config", "diff.crypt.textconv", "sed s/lr/decrypted/")
    (repository / "train.py").write_text("lr = 2\n")
    assert "+lr = 2" in describe_environment((), None)["git"]["diff"]


def test_with_no_git_the_commit_is_still_known(repository, monkeypatch):
    commit = git("rev-parse", "HEAD")
    git("pack-refs", "--all")
    monkeypatch.setenv("PATH", "")
    rows = rows_of(describe_environment((), None))
    assert (rows["commit"], rows["uncommitted changes"]) == (commit, "unknown, since there was no git")


def test_in_an_image_only_the_packages_on_top_are_listed(tmp_path, monkeypatch):
    installed = provenance._installed()
    listed = installed | {"numpy": "0.1"}
    components = [{"name": name, "version": version, "purl": f"pkg:pypi/{name}"} for name, version in listed.items()]
    (tmp_path / "sbom.cdx.json").write_text(json.dumps({"components": components}))
    (tmp_path / "image.json").write_text(json.dumps({"image": "lab:1", "lock_digest": "abc"}))
    monkeypatch.setenv("KILN_MANIFEST", str(tmp_path / "image.json"))
    monkeypatch.setenv("TORCHKILN_IMAGE", "example.test/lab@sha256:12")
    rows = rows_of(describe_environment((), None))
    assert (rows["image"], rows["lock"]) == ("lab:1 (sha256:12)", "abc")
    assert rows["packages on top"] == f"numpy {installed['numpy']}"


def test_a_long_diff_does_not_push_out_a_short_one(repository):
    (repository / "analysis.ipynb").write_text("output\n" * 50_000)
    (repository / "train.py").write_text("lr = 2\n")
    git("add", ".")
    found = describe_environment((), None)
    assert ("+lr = 2" in found["git"]["diff"], found["git"]["diff_is_whole"]) == (True, False)
    assert rows_of(found)["uncommitted changes"].startswith("analysis.ipynb, train.py")
