import pytest

from kiln.errors import InputError
from kiln.settings import Settings
from kiln.system.machine import Gpu, Machine
from kiln.tune.search import Study
from kiln.tune.spec import Choices, Range, default_space, read_space, slots_for

SPACE = {"lr": Range(1e-5, 1e-2, True), "batch_size": Choices((16, 32)), "epochs": Range(2, 8, False)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.toml", 'lr = "1e-5..1e-2"\nbatch-size = [16, 32]\nepochs = {low = 2, high = 8}'),
        ("s.yaml", "\ufefflr:\r\n  low: 1e-5\r\n  high: 0.01\r\n  log: true\r\nbatch_size: [16, 32]\r\nepochs: 2..8"),
        ("s.json", '{"--lr": "0.00001:0.01:log", "batch_size": "16，32", "epochs": {"low": 2.0, "high": 8}}'),
    ],
)
def test_a_file_and_flags_give_the_same_space(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_space([str(tmp_path / name)], fixed=()) == SPACE
    assert read_space([f"{name}={values}" for name, values in SPACE.items()], fixed=()) == SPACE


@pytest.mark.parametrize(
    ("item", "words"),
    [
        ("weight_decai=0.1,0.2", "did you mean weight_decay"),
        ("out=a,b", "not a setting that can be searched"),
        ("lr=1e-2..1e-5", "from a lower number"),
        ("warmup=0..0.2:log", "cannot begin at 0"),
        ("batch-size=16,many", "cannot take 'many'"),
        ("lr=1e-5...1e-2", "cannot take"),
        ("weight-decay=0,01", "decimal comma"),
        ("lr=" + "0.1," * 100 + "x", "cannot take 'x'"),
        ("~nobody-at-all/x", "neither a file"),
        ("lr=", "no values"),
        ("seed=1,2", "both given and searched"),
        ("space.toml", "neither a file"),
    ],
)
def test_a_bad_space_gets_cause_and_fix(item, words):
    with pytest.raises(InputError, match=words):
        read_space([item], fixed={"seed"})


def test_the_default_space_leaves_out_what_is_given():
    assert set(default_space(Settings(), is_text=False, fixed={"lr"})) == {"weight_decay", "warmup", "batch_size"}
    assert "batch_size" not in default_space(Settings(max_steps=5), is_text=True, fixed=())


def test_each_gpu_gets_a_trial():
    gpus = tuple(Gpu(name="A", uuid=str(n), capability=(8, 0), total_bytes=1, free_bytes=1) for n in range(3))
    machine = Machine(cpus=24, memory_bytes=1, shm_bytes=1, gpus=gpus)
    slots = slots_for(machine, Settings(metrics_port=8000), None)
    assert slots == [
        {"nproc_per_node": 1, "device": f"cuda:{n}", "metrics_port": 8000 + n, "workers": 6} for n in range(3)
    ]
    assert [slot["memory_fraction"] for slot in slots_for(machine, Settings(device="cuda:1"), 2)] == [0.45, 0.45]


def test_a_resumed_study_tries_new_settings_and_seeks_the_lowest_loss(tmp_path):
    for _ in range(4):
        study = Study(tmp_path / "a?b%20.db", SPACE, seed=0, prune=True)
        trial = study.next_trial()
        study.should_prune(trial, ["min", "loss"], 1, {"loss": trial.params["lr"]})
        study.complete(trial, {"steps": 1, "val_loss": trial.params["lr"]})
    values = [trial["value"] for trial in study.trials()]
    assert len(set(values)) == 4 and study.best()["value"] == min(values) > 0
    assert study.should_prune(study.next_trial(), ["min", "loss"], 1, {"loss": 1})
    assert not study.should_prune(study.next_trial(), ["min", "loss"], 1, {"loss": 0})
