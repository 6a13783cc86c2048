"""Merges a run's LoRA adapter into its base model, as a folder that Transformers loads."""

import shutil
import tempfile
from pathlib import Path

import safetensors

from kiln.errors import InputError, KilnError
from kiln.inference.loading import load_text_model
from kiln.inference.trained_run import TrainedRun
from kiln.tasks.models.failures import first_line
from kiln.tasks.models.transformers_files import CONFIG
from kiln.utils.phases import phase


@phase("merging the adapter")
def write_merged(run: TrainedRun, out: Path) -> None:
    """`out` appears only when it is whole."""
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.", dir=out.absolute().parent))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}.", "give --out a writable place.") from None
    try:
        model, tokenizer = load_text_model(run, dtype="auto")
        model.save_pretrained(partial := scratch / "model")
        tokenizer.save_pretrained(partial)
        for file in partial.glob("*.safetensors"):
            shutil.copymode(partial / CONFIG, file)  # safetensors ignores the umask
        partial.rename(out)
    except (OSError, safetensors.SafetensorError) as error:
        raise KilnError(
            f"cannot write {out}: {first_line(error)}", "free some space, or choose another --out."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
