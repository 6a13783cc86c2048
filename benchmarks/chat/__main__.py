"""Chat fine-tuning with LoRA, against TRL: `python -m benchmarks.chat sft|dpo|scaling [DATA]`.

sft      compares speed, peak memory and validation loss with SFTTrainer, as it comes and tuned.
dpo      compares them with DPOTrainer.
scaling  trains for a step on 10,000 and on 100,000 conversations, with an empty cache.

DATA is a JSON array, such as Alpaca. Without it, the conversations are generated. A CPU trains SmolLM2-135M-Instruct.
A GPU needs no network: it trains random weights in the shape of Qwen2.5-1.5B, on generated conversations.
"""

import argparse
import json
import random
import string
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.chat.peer import WAYS
from benchmarks.processes import Result, cold_caches, run
from kiln.system.machine import probe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRAIN = [sys.executable, "-m", "kiln", "train", "--json", "--fresh", "--out=run", "--lora", "--val=val.json"]
AS_THE_PEER = ["--epochs=1", "--schedule=constant", "--warmup=0", "--lr=2e-4"]
MARKED_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"
)
QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12}
QWEN |= {"num_key_value_heads": 2, "head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": True}
QWEN |= {"max_position_embeddings": 32768, "initializer_range": 0.02}
LONGEST_CHAT, TEMPLATE_TOKENS = 3840, 21
_PEER_STEPS_ON_A_GPU = 60
"""Enough for their speed. A whole run of theirs takes minutes."""


def generated(count: int, *, preferences: bool = False) -> list[dict]:
    """Their lengths in bytes are like Alpaca's in tokens."""
    rng = random.Random(0)

    def text(usual: int) -> str:
        return "".join(rng.choices(string.ascii_lowercase, k=1 + min(450, int(usual * rng.lognormvariate(0, 0.7)))))

    answers = ("chosen", "rejected") if preferences else ("output",)
    return [{"instruction": text(40)} | {name: text(130) for name in answers} for _ in range(count)]


def mixed_lengths(count: int) -> list[dict]:
    """Chats of about 412 bytes on average and 3,840 at most, of which a third is the question."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        length = min(LONGEST_CHAT - TEMPLATE_TOKENS, 8 + int(260 * rng.lognormvariate(0, 0.9)))
        text, split = "".join(rng.choices(string.ascii_lowercase, k=length)), 1 + int(length * rng.betavariate(2, 4))
        rows.append({"instruction": text[: min(split, length - 1)], "output": text[min(split, length - 1) :]})
    return rows


def write_model(folder: Path, size: str) -> None:
    import torch

    from tests.runtime.chat import byte_tokenizer, chat_model

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # where random numbers take no time
        chat_model(folder, "llama", byte_tokenizer(MARKED_CHATML), "bfloat16", **QWEN if size == "1.5B" else {})


def made_model(folder: Path, size: str) -> str:
    # In a subprocess, to keep this process small: a child's peak RSS starts at its parent's RSS.
    run([sys.executable, "-m", "benchmarks.chat", "write", size], cwd=folder)
    return str(folder / "model")


def figures(result: Result, ends: list[float], tokens: list[int], gpu_bytes: int | None, loss: float | None) -> dict:
    """The speed leaves out the first quarter of the steps, in which kernels are tuned and most graphs captured."""
    first = max(1, len(ends) // 4)
    return {
        "tokens_per_second": round(sum(tokens[first : len(ends)]) / (ends[-1] - ends[first - 1]), 1),
        "peak_megabytes": (gpu_bytes or result.peak_bytes) // 10**6,
        "first_step_seconds": round(ends[0] - result.began, 1),
    } | ({} if loss is None else {"val_loss": round(loss, 4), "seconds": round(result.seconds, 1)})


def ours(folder: Path, flags: list[str]) -> tuple[dict, dict, list[int]]:
    """The figures, the plan, and each step's tokens."""
    result = run([*_TRAIN, *flags], cwd=folder, **cold_caches(folder))
    summary, events = json.loads(result.output), (folder / "run/events.jsonl").read_text().splitlines()
    steps = [event for event in map(json.loads, events) if event["event"] == "step"]
    ends, tokens = ([step[key] for step in steps] for key in ("time", "tokens"))
    plan = {name: summary["plan"][name]["value"] for name in ("device", "precision", "compile", "cuda_graphs")}
    gpu_bytes = summary["peak_memory_bytes"] if plan["device"] != "cpu" else None
    return figures(result, ends, tokens, gpu_bytes, summary["val_loss"]), plan, tokens


def compare(folder: Path, arguments: argparse.Namespace) -> dict:
    on_gpu, is_dpo = bool(probe().gpus), arguments.what == "dpo"
    batch_size = 2 if is_dpo and not on_gpu else 8
    count = batch_size * (arguments.steps or (400 if on_gpu else 8))
    held_out = 4 if is_dpo else 16
    if arguments.data:
        rows = json.loads(arguments.data.read_bytes())
    elif on_gpu and not is_dpo:
        rows = mixed_lengths(count + held_out)
    else:
        rows = generated(count + held_out, preferences=is_dpo)
    (folder / "train.json").write_text(json.dumps(rows[:count]))
    (folder / "val.json").write_text(json.dumps(rows[count : count + held_out]))
    if on_gpu or arguments.rehearse:
        model = made_model(folder, "tiny" if arguments.rehearse else "1.5B")
    else:
        run([sys.executable, "-m", "kiln", "fetch", model := MODEL], cwd=folder, HF_HUB_OFFLINE="0")
    flags = ["--data=train.json", f"--model={model}", f"--batch-size={batch_size}", *AS_THE_PEER]
    flags += [f"--max-length={LONGEST_CHAT}"] if on_gpu and not arguments.rehearse else []
    # One sample per pass leaves a GPU waiting for the host.
    ways = ["unpadded"] if is_dpo and not on_gpu else [way for way in WAYS if not on_gpu or way != "unpadded"]
    ways = [way for way in ways if find_spec("trl") and not (is_dpo and way == "padding-free")]
    peer_steps = _PEER_STEPS_ON_A_GPU if on_gpu and count > batch_size * _PEER_STEPS_ON_A_GPU else 0
    own, rounds, report = [], {way: [] for way in ways}, {}
    for number in range(arguments.rounds):
        found, plan, tokens = ours(folder, flags)
        own.append(found)
        report["train"] = plan | {"rounds": own}
        print("train", found, file=sys.stderr)
        # Later rounds repeat only the fastest peer.
        for way in sorted(ways, key=lambda way: -rounds[way][0]["tokens_per_second"])[:1] if number else ways:
            result = run([sys.executable, "-m", "benchmarks.chat.peer", "run", way, peer_steps], cwd=folder)
            found = json.loads(result.output.splitlines()[-1])
            rounds[way].append(figures(result, found["step_ends"], tokens, found["gpu_bytes"], found["val_loss"]))
            print(way, rounds[way][-1], file=sys.stderr)
    if on_gpu and not plan["compile"]:  # what a longer run does by itself
        found, plan, _ = ours(folder, [*flags, "--compile=on"])
        report["train --compile on"] = plan | {"rounds": [found]}
    peers = {
        f"TRL, {WAYS[way]}": {"rounds": theirs, "train's ratio": ratios(own, theirs)} for way, theirs in rounds.items()
    }
    return report | (peers or {"TRL": "not installed"})


def ratios(ours: list[dict], theirs: list[dict]) -> dict:
    """The median over the rounds that both ran in."""
    return {key: round(median(a[key] / b[key] for a, b in zip(ours, theirs, strict=False)), 3) for key in theirs[0]}


def scaling(folder: Path) -> dict:
    model, results = made_model(folder, "tiny"), []
    (folder / "val.json").write_text(json.dumps(rows := generated(8)))
    for count in (10_000, 100_000):
        with (folder / f"{count}.jsonl").open("w") as file:
            file.writelines(json.dumps(rows[at % 8] | {"input": str(at)}) + "\n" for at in range(count))
        results.append(run([*_TRAIN, f"--data={count}.jsonl", f"--model={model}", "--max-steps=1"], cwd=folder))
    few, many = results
    return {
        "seconds": [round(few.seconds, 1), round(many.seconds, 1)],
        "peak_megabytes": [few.peak_bytes // 10**6, many.peak_bytes // 10**6],
        "memory_ratio": round(many.peak_bytes / few.peak_bytes, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["sft", "dpo", "scaling", "write"], help="write only makes a model, here")
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA")
    parser.add_argument("--steps", type=int, help="default: 8 on a CPU, 400 on a GPU")
    parser.add_argument("--rounds", type=int, default=1, help="the contenders take turns")
    parser.add_argument("--rehearse", action="store_true", help="use a tiny random model")
    arguments = parser.parse_args()
    if arguments.what == "write":
        write_model(Path("model"), str(arguments.data))
        return
    with tempfile.TemporaryDirectory() as name:
        report = scaling(Path(name)) if arguments.what == "scaling" else compare(Path(name), arguments)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
