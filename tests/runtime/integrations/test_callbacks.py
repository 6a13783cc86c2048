"""The callbacks, in real scripts of the real libraries under `train --out`."""

from pathlib import Path

import pytest

from tests.faults.commands import EXAMPLE, Command
from tests.runtime.chat import chat_model
from tests.runtime.commands import kiln, kiln_json
from tests.runtime.training import contents

pytestmark = pytest.mark.ci

WEIGHTS = Path("model.safetensors")
SIGNAL = """
class Signal(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if str(state.global_step) == os.environ.get("STOP_AT") and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
"""
DPO = f"""
import os, signal, transformers
from datasets import Dataset
from trl import DPOConfig, DPOTrainer
from kiln.integrations.trl import KilnCallback
{SIGNAL}
rows = Dataset.from_list([{{"prompt": "a" * n, "chosen": " b", "rejected": " c"}} for n in range(1, 9)])
options = dict(max_steps=6, logging_steps=1, use_cpu=True, bf16=False, save_strategy="no")
options |= dict(per_device_train_batch_size=2)
config = DPOConfig(os.environ["KILN_OUT"], report_to="none", gradient_checkpointing=False, **options)
DPOTrainer("model", args=config, train_dataset=rows, callbacks=[KilnCallback(), Signal()]).train()
"""
LIGHTNING = """
import os, torch
import LIBRARY as pl
from kiln.integrations.lightning import KilnCallback, last_checkpoint

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        if str(self.global_step) == os.environ.get("STOP_AT") and index % 2 == 0:
            os.system("kill -TERM 0")
        self.log("size", 3.0)
        return self.layer(batch).mean() * 0 + 0.5

    def validation_step(self, batch, index):
        self.log("val/accuracy", 0.75)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)

out, loader = os.environ["KILN_OUT"], torch.utils.data.DataLoader(torch.ones(32, 2), 4, num_workers=1)
options = dict(max_epochs=3, accumulate_grad_batches=2, log_every_n_steps=1, logger=False)
trainer = pl.Trainer(default_root_dir=out, callbacks=[KilnCallback()], **options)
import atexit
atexit.register(trainer.save_checkpoint, f"{out}/best.ckpt", weights_only=True)
trainer.fit(Model(), loader, loader, ckpt_path=last_checkpoint(out))
"""


@pytest.mark.release
def test_the_example_is_stopped_on_one_machine_crashes_on_another_and_finishes(s3, tmp_path):
    # Without last_checkpoint, as most scripts resume.
    resume = "resume_from_checkpoint=any(name.startswith('checkpoint-') for name in os.listdir(out))"
    crash = """
save = trainer._save_optimizer_and_scheduler
def crashing(folder):
    if trainer.state.global_step == 90 and not os.path.exists("crashed"):
        open("crashed", "w")
        os.kill(os.getpid(), signal.SIGKILL)
    save(folder)
trainer._save_optimizer_and_scheduler = crashing
trainer.train("""
    source = EXAMPLE.read_text().replace("resume_from_checkpoint=last_checkpoint(out)", resume)
    source = source.replace("[KilnCallback()]", "[KilnCallback(), Signal()]").replace("trainer.train(", crash)
    (tmp_path / "a.py").write_text(source.replace("parser = ", f"import signal, transformers\n{SIGNAL}\nparser = "))
    words = ["--sync", s3.address, "--max-restarts=1", "a.py", "--epochs=2", "--save-steps=30"]
    first, second = (Command(tmp_path, name, *words) for name in ("first", "second"))
    first.finish(status=143, STOP_AT="36")
    assert (first.summary()["status"], first.summary()["steps"]) == ("stopped", 37)
    assert not (first.path / "final").exists()
    assert "checkpoint-90 was half-written" in second.finish()
    assert second.events("resume")[0]["lost_steps"] == 0
    assert [each["step"] for each in second.events("resume", "validation")] == [37, 50, 60, 100]
    assert second.steps() == [25, 50, 75, 100]
    assert "home: done" in kiln("runs", "pull", s3.address, "home", cwd=tmp_path).stdout
    assert contents(tmp_path / "home/final") == contents(second.path / "final") != {}
    Command(tmp_path, "whole", *words[3:]).finish()
    assert contents(tmp_path / "whole/final")[WEIGHTS] == contents(second.path / "final")[WEIGHTS]
    job = kiln_json("runs", "show", "home", cwd=tmp_path)
    assert (job["progress"], job["length"], set(job["scores"])) == (100, 100, {"val_loss", "val_accuracy"})


@pytest.mark.release
def test_a_signal_to_one_rank_of_trl_makes_both_save(tmp_path):
    chat_model(tmp_path / "model")
    (tmp_path / "a.py").write_text(DPO)
    run = Command(tmp_path, "run", "--torchrun", "--nproc-per-node=2", "a.py")
    run.finish(status=143, STOP_AT="2")
    assert {"rng_state_0.pth", "rng_state_1.pth", "trainer_state.json"} < set(
        map(str, contents(run.path / "checkpoint-3"))
    )
    assert (run.steps(), run.summary()["status"], run.events("step")[0]["samples"]) == ([1, 2, 3], "stopped", 4)
    kiln("report", "run", cwd=tmp_path)
    assert "Training rewards/margins" in (run.path / "report.html").read_text()


@pytest.mark.release
def test_lightning_saves_when_every_process_is_signalled_and_resumes_under_its_other_name(tmp_path):
    run = Command(tmp_path, "run", "a.py")
    (tmp_path / "a.py").write_text(LIGHTNING.replace("LIBRARY", "lightning"))
    run.finish(status=143, STOP_AT="5")
    assert (run.summary()["steps"], run.events("signal")[0]["lost_steps"]) == (6, 0)
    (tmp_path / "a.py").write_text(LIGHTNING.replace("LIBRARY", "pytorch_lightning"))
    run.finish()
    assert [each["step"] for each in run.events("resume")] == [6]
    assert run.steps() == list(range(1, 13))
    assert {(each["loss"], each["lr"], each["samples"]) for each in run.events("step")} == {(0.5, 0.25, 8)}
    assert (run.summary()["val_accuracy"], run.events("metrics")[0]["metrics"]) == (0.75, {"size": 3})
