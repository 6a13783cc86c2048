"""What a command's log and its stored arguments hold."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.jobs.logs import LineWriter
from kiln.rundir.secrets import Secrets
from tests.support.private_keys import KEY_LINES, PRIVATE_KEYS

SECRET = "s3cret-value-0123"
SECRETS = Secrets(["--token", SECRET], {})


def logged(*chunks):
    written = []
    writer = LineWriter(written.append, SECRETS)
    for chunk in chunks:
        writer.feed(chunk)
    writer.close()
    return b"".join(written)


@pytest.mark.parametrize(
    "words",
    [
        ["--hf_token", "@"],
        ["--hub-token=@"],
        ["--wandb_api_key", "@"],
        ["--apiKey", "@"],
        ["-password", "@"],
        ["+logger.api_key=@"],
        ["env", "AWS_SECRET_ACCESS_KEY=@", "python"],
        ["sh", "-c", "HF_TOKEN=@ python a.py --lr 1"],
        ["sh", "-c", "python a.py --do_train --token '@' --lr 1"],
        ["--config", '{"lr": 1, "hub": {"token": "@"}}'],
        ["--data", "https://host/a.csv?x=1&token=@&y=2"],
        ["--data=https://host/a.csv?X-Amz-Signature=@"],
        ["--anthropic_key", "@"],
        ["--hftoken=@"],
        ["--hf_token_read", "@"],
        ["curl", "-u", "me:@"],
        ["-H", "Authorization: Bearer @"],
    ],
)
def test_a_secret_is_hidden_wherever_it_is_named(words):
    typed = [word.replace("@", SECRET) for word in words]
    assert Secrets(typed, {}).arguments == [word.replace("@", "***") for word in words]


def test_a_secret_is_known_by_its_shape_or_its_variable_and_a_short_one_by_its_place():
    secrets = Secrets(["hf_" + "a" * 34, f"x={SECRET}", "--password", "1", "--lr", "1"], {"WANDB_API_KEY": SECRET})
    assert secrets.arguments == ["***", "x=***", "--password", "***", "--lr", "1"]


def test_a_shell_scripts_secrets_and_those_of_a_known_shape_stay_out_of_the_log():
    script = f"set -x\nexport MY_PASSWORD={SECRET} HF_TOKEN=${{HF_TOKEN:-}}\nwandb login {'a1' * 20}\n"
    printed = f"{SECRET} {'a1' * 20} hf_{'aB' * 17} postgres://me:pw@host/db $HF_TOKEN"
    assert Secrets([], {}, script).hide(printed.encode()) == b"*** *** *** postgres://me:***@host/db $HF_TOKEN"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("assigned", ["=@", " = @", "= @", " =@", "   =   @", '="@" # mine'])
def test_a_secret_in_dotenv_is_found_however_it_is_typed(tmp_path, monkeypatch, assigned, encoding):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text(f"DB_PASSWORD{assigned.replace('@', SECRET)}\r\nLR=1\r\n", encoding)
    assert Secrets([], {}).hide_in(f"got {SECRET}") == "got ***"


def test_an_emptied_variable_or_a_comparison_holds_no_secret():
    assert Secrets([], {}, 'HF_TOKEN= python a.py\n[ "$PASSWORD" == x ]\n').longest == 0


def test_ordinary_arguments_are_not_secrets():
    words = ["--tokenizer", "gpt2", "--max_new_tokens", "1000", "--pad_token", "<pad>", "--text_key", "content"]
    words += ["--use_auth_token", "True", "--eot_token", "<|eot|>", "--num_token", "4096", "--p", "Basic arithmetic"]
    words += ["--tokenizer", "meta-llama/Llama-3.1-8B", "hf_model_with_a_long_name_of_many_words"]
    words += ["--keys", "a,b", "--token", "--lr", "1", "s3://bucket/key", "git@host:a/b", "sh", "a --token $HF_TOKEN"]
    environ = {"TOKENIZERS_PARALLELISM": "whatever1", "PWD": "whatever1", "GOOGLE_APPLICATION_CREDENTIALS": "/a/b.json"}
    secrets = Secrets(words, environ)
    assert (secrets.arguments, secrets.longest) == (words, 0)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([SECRET, "\n", "\r", "\r\n", "é", "\x1b[1m", "x" * 65_530]), max_size=12), st.data())
def test_no_secret_reaches_the_log_however_the_output_is_cut(parts, data):
    text = "".join(parts).encode()
    cuts = sorted(data.draw(st.lists(st.sampled_from([n for n in range(len(text) + 1) if text[n : n + 2] != b"xx"]))))
    log = logged(*(text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)))
    assert SECRET.encode() not in log.replace(b"\n", b"") and b"\r" not in log
    if b"\r" not in text and b"\x1b" not in text:
        assert log.replace(b"\n", b"") == text.replace(SECRET.encode(), b"***").replace(b"\n", b"")


def test_a_progress_bar_leaves_a_few_plain_lines():
    bar = [b"\r\x1b[32m%d%%\x1b[0m" % percent for percent in range(101)]
    assert logged(b"first\r\n", *bar, b"\n", b"last") == b"first\n0%\n100%\nlast\n"


@pytest.mark.parametrize("unit", [b"a line\n", b"x", b"50%\r", b"\r"])
def test_endless_output_is_not_kept(unit):
    writer, chunk = LineWriter(len, SECRETS), unit * (2**14 // len(unit))
    tracemalloc.start()
    for _ in range(256):
        writer.feed(chunk)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("OSS_SECRET_ACCESS_KEY", "@", "/k3Jx9+dummyDUMMYdummy0123456789abcdEFGH"),
        ("PGPASSWORD", "@", "Pg5ecretValue77"),
        ("MYSQL_PWD", "@", "My5ecretValue77"),
        ("DB_PASSWORD", "@", "hunter2"),
        ("DSN", "host=db user=me password=@ dbname=a", "hunter2"),
        ("ODBC", "Server=db;Uid=me;Pwd=@;", "hunter2"),
        ("AZURE", "AccountName=me;AccountKey=@;EndpointSuffix=x", "a1B2c3D4e5F6g7H8+/i9=="),
    ],
)
def test_a_variables_secret_is_hidden_wherever_it_is_printed(name, value, secret):
    secrets = Secrets([], {name: value.replace("@", secret)})
    assert secrets.hide(f"it is {secret}.".encode()) == b"it is ***."


def test_a_secret_is_hidden_as_a_dictionary_prints_it():
    environ = {"MY_PRIVATE_KEY": f"-----BEGIN\n{'aB3' * 20}\n-----END", "DB_PASSWORD": "back\\slash"}
    assert Secrets([], environ).hide(str(environ).encode()) == str(dict.fromkeys(environ, "***")).encode()


def test_a_short_secret_is_hidden_as_a_word_or_beside_its_name_and_never_within_a_number():
    assert Secrets(["--pass", "1000"], {}).hide(b"step 1000 loss 0.1000") == b"step 1000 loss 0.1000"
    assert (
        Secrets(["--password", "1000"], {}).hide(b"1000: loss 0.1000 1000.5 21000") == b"***: loss 0.1000 1000.5 21000"
    )
    assert Secrets([], {"DB_PASSWORD": "ab"}).hide(b"{'DB_PASSWORD': 'ab'} ab") == b"{'DB_PASSWORD': '***'} ab"


def test_the_keys_in_credential_files_and_in_a_named_config_are_known(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env.local").write_text("MY_API_KEY=from-dotenv-01\n")
    (tmp_path / ".netrc").write_text("machine api.wandb.ai\n  login user\n  password from-netrc-0123\n")
    (tmp_path / "a.yaml").write_text("hub_token: fromconfig0123456789\npassword: args.password\n")
    secrets = Secrets(["--config=a.yaml"], {"HOME": str(tmp_path)})
    assert (
        secrets.hide(b"from-dotenv-01 from-netrc-0123 fromconfig0123456789 args.password")
        == b"*** *** *** args.password"
    )


@pytest.mark.parametrize("kind", PRIVATE_KEYS)
@settings(derandomize=True, max_examples=30, deadline=None)
@given(size=st.integers(1, 400), spell=st.sampled_from([str, json.dumps]))
def test_a_private_key_is_hidden_however_it_arrives(kind, size, spell):
    text = f"loss 0.5\n{spell(PRIVATE_KEYS[kind])}\nloss 0.4\n".encode()
    log = logged(*(text[start : start + size] for start in range(0, len(text), size))).decode()
    assert not [line for line in KEY_LINES if line in log]
    assert log.startswith("loss 0.5\n") and log.endswith("\nloss 0.4\n")


def test_a_line_that_only_begins_a_key_is_kept():
    text = b"-----BEGIN PRIVATE KEY-----\nis what the file should start with\n"
    assert logged(text) == text
