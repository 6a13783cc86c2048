"""One run of TRL's SFTTrainer or DPOTrainer: `python -m benchmarks.chat.peer RUN WAY [STEPS]`. It prints its figures.

It takes its model, data and hyperparameters from the folder of a `train` run, and sees the same batches.
"""

import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path

WAYS = {
    "default": "as it comes",
    "unpadded": "no gradient checkpointing, one sample per pass",
    "padding-free": "no gradient checkpointing, packed with padding_free, and Liger on a GPU if it is installed",
}


def rows_of(path: str, order: list[int] | None = None) -> list[dict]:
    from kiln.data.tables import Layout, open_table

    found = [row.conversation for row in open_table(Path(path), Layout(chat="detect")).rows()]
    rows = [
        {"prompt": each.messages[:at], "chosen": each.messages[at:], "rejected": each.rejected[at:]}
        if (at := each.prompt_length)
        else {"messages": each.messages}
        for each in found
    ]
    return [rows[index] for index in order] if order else rows


def options_of(way: str, batch_size: int, *, on_gpu: bool) -> dict:
    options = {"per_device_train_batch_size": batch_size}
    if way == "default":
        return options
    from trl import SFTConfig

    renamed = "activation_checkpointing" in SFTConfig.__dataclass_fields__
    options |= {"activation_checkpointing" if renamed else "gradient_checkpointing": False}
    if way == "unpadded":
        return options | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": batch_size}
    return options | {"padding_free": True, "use_liger_kernel": on_gpu and bool(find_spec("liger_kernel"))}


def train(run: Path, way: str, steps: int = 0) -> dict:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from kiln.data.sampler import BatchSampler

    settings, summary = (json.loads((run / name).read_text()) for name in ("settings.json", "summary.json"))
    on_gpu, is_dpo, ends = torch.cuda.is_available(), settings["objective"] == "dpo", []
    sampler = BatchSampler(samples=summary["train_samples"], batch_size=settings["batch_size"], seed=settings["seed"])
    order = [int(index) for step in range(steps or summary["steps"]) for index in sampler.batch_indexes(step).indexes]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **others):
            if on_gpu:
                torch.cuda.synchronize()
            ends.append(time.time())

    torch.backends.cuda.enable_cudnn_sdp(way == "default")  # it builds a plan for each shape
    options = options_of(way, settings["batch_size"], on_gpu=on_gpu)
    if options.get("padding_free"):  # it takes no max_length, and no sample here is longer
        options["max_length"] = None
    arguments = (trl.DPOConfig if is_dpo else trl.SFTConfig)(
        "trl",
        use_cpu=not on_gpu,
        bf16=summary["plan"]["precision"]["value"] == "bf16",  # its default, which a CPU without bf16 would emulate
        per_device_eval_batch_size=1,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=settings["lr"],
        lr_scheduler_type="constant",
        weight_decay=settings["weight_decay"],
        save_strategy="no",
        report_to="none",
        **{"max_length": settings["max_length"]} | options | ({} if is_dpo else {"assistant_only_loss": True}),
    )
    dtype = torch.bfloat16 if on_gpu and way != "default" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["model"], dtype=dtype)
    transformers.set_seed(settings["seed"])  # for the same adapter
    rank = settings["lora_rank"]
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = (trl.DPOTrainer if is_dpo else trl.SFTTrainer)(
        peft.get_peft_model(model, lora),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows_of(settings["data"], order)),
        eval_dataset=datasets.Dataset.from_list(rows_of(settings["val"])),
        callbacks=[Clock()],
    )
    trainer.train()
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    return {
        "step_ends": ends,
        "gpu_bytes": peak,
        "val_loss": None if steps else trainer.evaluate()["eval_loss"] if is_dpo else token_mean(trainer),
    }


def token_mean(trainer) -> float:
    """Trainer's own figure is a mean over batches, which weighs short answers more."""
    import torch

    total = tokens = 0.0
    for batch in trainer.get_eval_dataloader():
        count = (batch["labels"][:, 1:] != -100).sum().item()
        with torch.no_grad():
            total += trainer.prediction_step(trainer.model.eval(), batch, True)[0].item() * count
        tokens += count
    return total / tokens


if __name__ == "__main__":
    print(f"\n{json.dumps(train(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:])))}")
