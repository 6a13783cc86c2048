"""Merges a run's LoRA adapter into its base model, as a folder that Transformers loads."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from kiln.console import phase
from kiln.errors import InputError, KilnError, print_stderr
from kiln.inference.trained_run import COPY_AGAIN, TrainedRun
from kiln.run_files import ADAPTER, SETTINGS, SPLIT_KEYS, SUMMARY, WEIGHTS, read_json, result_paths
from kiln.system.environment import turn_hub_kernels_off
from kiln.tasks.causal_lm.forward import next_token_scores
from kiln.tasks.models import lora
from kiln.tasks.models.hub import CONFIG, base_name, snapshot
from kiln.tasks.models.layers import MOST_DRIFT, drift, first_line, in_fp32, require_packages
from kiln.tasks.models.text_model import quiet

_TEXT = (
    "The kiln is loaded in the evening and fired overnight. By morning the glaze has melted, and the cooling begins."
)
_COMPARED_TOKENS = 64


@phase("merging the adapter")
def write_merged(run: TrainedRun, out: Path, base: str | None = None) -> None:
    """`out` appears only when it is whole, and gives the adapter's outputs. `base` is where the base model is now."""
    require_packages("text", "transformers", "peft")
    turn_hub_kernels_off()
    if not read_json(run.folder / SETTINGS).get("pretrained", True):
        cause = f"{run.folder} holds only an adapter, and its base model was not saved: --no-pretrained made it random."
        raise InputError(cause, "train again, with --fresh and without --no-merge.")
    folder = snapshot(base or base_name(run.folder / ADAPTER))
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.", dir=out.absolute().parent))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}.", "give --out a writable place.") from None
    try:
        with quiet():
            try:
                _merge(run, folder, partial := scratch / "model", "cuda" if torch.cuda.is_available() else "cpu")
            except torch.cuda.OutOfMemoryError:
                _merge(run, folder, partial := scratch / "model", "cpu")
        for name in (*result_paths(run.folder), SPLIT_KEYS):  # with the tokenizer and the generation config
            if Path(name).parts[0] != ADAPTER and (run.folder / name).is_file():
                (partial / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(run.folder / name, partial / name)
        shutil.copymode(partial / CONFIG, partial / WEIGHTS)  # safetensors ignores the umask
        partial.rename(out)
    except (OSError, safetensors.SafetensorError) as error:
        raise KilnError(
            f"cannot write {out}: {first_line(error)}", "free some space, or choose another --out."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _merge(run: TrainedRun, base: Path, folder: Path, device: str) -> None:
    import transformers

    adapter = run.folder.absolute() / ADAPTER
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(run.folder.absolute(), trust_remote_code=False)
        model = lora.adapted(base, adapter, dtype="auto", device=device)
    except torch.cuda.OutOfMemoryError:
        raise
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot load the model in {run.folder}: {first_line(error)}", COPY_AGAIN) from None
    if not (tokens := _sample(run, tokenizer)):
        raise InputError(f"{run.folder} lacks its tokenizer's vocabulary.", COPY_AGAIN)

    def outputs(model: Any) -> Tensor:
        with in_fp32(model, device):
            return next_token_scores(model, torch.tensor([tokens], device=device)).cpu()

    trained = outputs(model)
    with model.disable_adapter():
        untrained = outputs(model)
    del model

    def merged_in(dtype: torch.dtype | str) -> float:
        lora.save_merged(base, adapter, folder, dtype=dtype, device=device, pad_token_id=tokenizer.pad_token_id)
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        return drift(outputs(saved), trained, untrained)

    if (found := merged_in("auto")) <= MOST_DRIFT:
        return
    lora.require_room_for_fp32((folder / WEIGHTS).stat().st_size // 2, "use the adapter unmerged, or another machine.")
    (folder / WEIGHTS).unlink()
    if (left := merged_in(torch.float32)) > MOST_DRIFT:
        cause = f"merged, the model's outputs are off by {left:.0%} of what the adapter changes."
        raise KilnError(cause, f"use the adapter unmerged: {adapter}")
    print_stderr(f"the model is saved in fp32: half precision was off by {found:.0%} of what the adapter changes")


def _sample(run: TrainedRun, tokenizer: Any) -> list[int]:
    """A validation prompt with its answer, if the summary has one. The run's data may be gone."""
    text, longest = _TEXT, min(_COMPARED_TOKENS, run.description["max_length"])
    if (answers := read_json(run.folder / SUMMARY).get("answers")) and tokenizer.chat_template:
        turns = {"user": answers[0]["prompt"][:100], "assistant": answers[0]["after"]}
        text = tokenizer.apply_chat_template([{"role": r, "content": c} for r, c in turns.items()], tokenize=False)
    tokens = tokenizer(text, add_special_tokens=text == _TEXT)["input_ids"]
    return tokens[:1] + tokens[1:][1 - longest :]
