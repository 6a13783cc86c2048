"""Models that are no run: folders, names on the hub and PEFT adapters. The libraries alone give the right values."""

import io
import json
import shutil
import sys

import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers

from kiln.console import printable
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.runtime.chat import byte_tokenizer, chat_model, turns, write_chats, write_rows
from tests.runtime.inference.runs import WORDS, kiln, text_run
from tests.runtime.tasks.hubs import server, use_hub  # noqa: F401
from tests.runtime.training import CPU, write_images

OTHER_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role | upper }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>ASSISTANT: {% endif %}"
)


def printed(capsys, *arguments):
    status, out, err = kiln(capsys, *arguments, "--device=cpu", "--json")
    assert status == 0, err
    return json.loads(out)


def plain_folder(folder, task="text-classification"):
    text_run(folder, task)
    for name in ("model.json", "settings.json"):
        (folder / name).unlink()
    return folder


def adapted(model, folder, config):
    """As if it had been trained."""
    model = peft.get_peft_model(model, config)
    torch.manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def greedy(model, tokenizer, question, most=6):
    inputs = tokenizer.apply_chat_template(turns(question), add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**inputs, do_sample=False, max_new_tokens=most)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True).strip()


def answer_loss(model, tokenizer, question, answer):
    prompt = tokenizer.apply_chat_template(turns(question), add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([prompt + tokenizer(f"{answer}<|im_end|>", add_special_tokens=False)["input_ids"]])
    return model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)).loss.item()


def publish(hub, name, folder):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files |= {f"/{name}/resolve/main/{file}": content for file, content in files.items()}
    hub.files[f"/api/models/{name}"] = json.dumps({"siblings": [{"rfilename": file} for file in files]}).encode()


@pytest.mark.parametrize("form", ["folder", "lora", "ia3", "more tokens", "hub"])
def test_a_chat_model_answers_and_scores_as_with_the_libraries(form, tmp_path, capsys, monkeypatch, server, use_hub):  # noqa: F811
    name = chat_model(tmp_path / "base")
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(name), byte_tokenizer()
    if form != "folder":
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, use_dora=True, use_rslora=True, rank_pattern={"v_proj": 4})
        tokenizer.chat_template = OTHER_TEMPLATE
        if form == "more tokens":
            tokenizer.add_tokens(["Why"])
            model.resize_token_embeddings(len(tokenizer) + 3)
            config.modules_to_save = ["embed_tokens", "lm_head"]
        model.name_or_path = "someone/base" if form == "hub" else name
        config = peft.IA3Config(task_type="CAUSAL_LM") if form == "ia3" else config
        model = adapted(model, name := tmp_path / "adapter", config)
        tokenizer.save_pretrained(name)
    if form == "hub":
        use_hub(server.url)
        publish(server, "someone/base", tmp_path / "base")
        publish(server, name := "someone/adapter", tmp_path / "adapter")
    expected = greedy(model, tokenizer, "Why?")
    assert printed(capsys, "predict", name, "Why?", "--max-new-tokens=6") == [{"input": "Why?", "text": expected}]

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Why?\n")))
    status, out, _ = kiln(capsys, "chat", name, "--max-new-tokens=6", "--temperature=0", "--device=cpu")
    assert (status, out.strip()) == (0, printable(expected))

    data = write_rows(tmp_path / "d.jsonl", [{"messages": turns("Why?", "Because.")}])
    if form == "more tokens":
        assert f"the tokenizer of {name} gives 'Why' the id" in kiln(capsys, "eval", name, "--data", data)[2]
        return
    loss = printed(capsys, "eval", name, "--data", data)["loss"]
    assert loss == pytest.approx(answer_loss(model, tokenizer, "Why?", "Because."), rel=1e-4)


@pytest.mark.parametrize("form", ["folder", "adapter"])
def test_a_classifier_scores_texts_and_pairs_as_with_the_libraries(form, tmp_path, capsys):
    name, classes = plain_folder(tmp_path / "base"), 3 if form == "folder" else 5
    kind, tokenizer = transformers.AutoModelForSequenceClassification, transformers.AutoTokenizer.from_pretrained(name)
    model = kind.from_pretrained(name, num_labels=classes, ignore_mismatched_sizes=True)
    if form == "adapter":
        model = adapted(model, name := tmp_path / "adapter", peft.LoraConfig(task_type="SEQ_CLS", r=2))
    single, pair = (model(**tokenizer(*each, return_tensors="pt")).logits[0] for each in (["a b c"], ["a", "d e"]))
    found = printed(capsys, "predict", name, "a b c", "a\td e")
    assert [list(each["probabilities"].values()) for each in found] == [
        pytest.approx(each.softmax(0).tolist(), abs=1e-5) for each in (single, pair)
    ]
    (table := tmp_path / "t.csv").write_text("sentence1,sentence2,label\na,d e,2\n")
    assert printed(capsys, "eval", name, "--data", table)["loss"] == pytest.approx(-pair.log_softmax(0)[2].item(), 1e-4)
    printed(capsys, "predict", name, table, "--out", out := tmp_path / "p.csv")
    assert out.read_text().splitlines()[1].startswith(f"a,d e,LABEL_{pair.argmax()},")


@pytest.mark.ci
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_run_and_its_merged_folder_answer_as_the_model_that_was_trained(quantize, tmp_path, capsys):
    base, data, run = chat_model(tmp_path / "base"), write_chats(tmp_path / "d.jsonl", 20), tmp_path / "run"
    options = {"lora": True, "quantize": quantize, "merge": False, "lr": 0.003, "max_steps": 2}
    summary = fit(
        *open_task(Settings(data=data, val=write_chats(tmp_path / "v.jsonl", 3, 1), model=base, out=run, **options)),
        CPU,
    )
    assert kiln(capsys, "merge", run, "--out", tmp_path / "merged")[0] == 0
    models = run, run / "adapter", tmp_path / "merged"
    answers = [printed(capsys, "predict", model, "Why?", "abc?", "--max-new-tokens=12") for model in models]
    assert answers[0] == answers[1] == answers[2]
    for model in models:
        loss = printed(capsys, "eval", model, "--data", tmp_path / "v.jsonl")["loss"]
        assert loss == pytest.approx(summary["val_loss"], rel=2e-3)
    chat_model(tmp_path / "base", initializer_range=0.2)
    assert "not those that the adapter" in kiln(capsys, "predict", run, "Why?", "--device=cpu")[2]


def test_a_base_model_without_a_padding_token_continues_prompts(tmp_path, capsys, language_model):
    folder = plain_folder(tmp_path / "model", "causal-lm")
    transformers.AutoTokenizer.from_pretrained(folder, pad_token=None).save_pretrained(folder)
    arguments = "a", " ".join(WORDS[4:9]), "--max-new-tokens=4"
    assert printed(capsys, "predict", folder, *arguments) == printed(capsys, "predict", language_model, *arguments)
    assert "has no chat template" in kiln(capsys, "chat", folder, "--device=cpu")[2]


def test_an_imagenet_model_predicts_with_english_names(tmp_path, capsys):
    (folder := tmp_path / "model").mkdir()
    state = timm.create_model("test_resnet").state_dict()
    state["fc.bias"][1] = 100
    safetensors.torch.save_file(state, folder / "model.safetensors")
    (folder / "kiln-model.json").write_text('{"model": "test_resnet"}')
    (found,) = printed(capsys, "predict", folder, write_images(tmp_path / "images", each=1) / "red/0.png")
    assert (found["label"], len(found["probabilities"])) == ("n01443537 goldfish", 1000)


def _without_head(adapter, base):
    config = transformers.AutoConfig.from_pretrained(base)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(base)


def _deeper(adapter, base):
    config = transformers.AutoConfig.from_pretrained(base, num_hidden_layers=2)
    transformers.BertForSequenceClassification(config).save_pretrained(base)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda adapter, base: shutil.rmtree(base), "which is not on this machine"),
        (lambda adapter, base: (adapter / "adapter_model.safetensors").write_text("{"), "cannot read the adapter"),
        (lambda adapter, base: (adapter / "adapter_config.json").write_text("{"), "names its base model"),
        (_without_head, "bert.pooler.dense.bias"),
        (_deeper, "does not fit its base model"),
    ],
)
def test_an_adapter_that_cannot_give_its_model_is_refused(damage, message, tmp_path, capsys):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base := plain_folder(tmp_path / "base"))
    adapted(model, adapter := tmp_path / "adapter", peft.LoraConfig(task_type="SEQ_CLS", r=2))
    damage(adapter, base)
    (table := tmp_path / "t.csv").write_text("text,label\na b,2\nc d,1\n")
    for command in (["predict", adapter, "a"], ["eval", adapter, "--data", table]):
        status, _, err = kiln(capsys, *command, "--device=cpu")
        assert (status, message in err) == (2, True), err


def test_a_mistyped_run_is_not_looked_up_on_the_hub(tmp_path, capsys, monkeypatch, server, use_hub):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    use_hub(server.url)
    status, _, err = kiln(capsys, "predict", "runs/typo", "a")
    assert (status, "there is no run folder runs/typo" in err, server.requests) == (2, True, [])
