import re
import shlex

import pytest
import tomllib
import typer
from typer.testing import CliRunner

import kiln
from kiln.cli import kiln_app
from kiln.cli.options import given, with_usual_booleans
from kiln.errors import InputError
from kiln.run_files import read_json
from kiln.settings import Settings, resolve_settings
from kiln.settings.resolve import EQUIVALENTS, KEYS, as_flags, as_variables, settings_from_keywords
from kiln.tasks import Defaults
from kiln.trainer.schedule import make_schedule
from kiln.tune.spec import default_space, read_space
from tests.runtime.commands import kiln as run_kiln
from tests.runtime.toy import Toy
from tests.runtime.training import RUNTIME

USUAL = {"learning_rate": "0.5", "output_dir": "o", "num_workers": "3", "max_grad_norm": "2", "keep_weights": "last"}
USUAL |= {"nproc_per_node": "4", "fsdp": "true"}
MEANT = resolve_settings(
    {
        "lr": "0.5",
        "out": "o",
        "workers": "3",
        "max_grad_norm": "2",
        "keep_weights": "last",
        "nproc_per_node": "4",
        "fsdp": "true",
    },
    {},
)
KILN = typer.main.get_command(kiln_app())


def parsed(words):
    with KILN.make_context("kiln", ["train"]) as parent:
        params = KILN.commands["train"].make_context("train", words, parent).params
    return resolve_settings(given({name: value for name, value in params.items() if name in KEYS}), {})


def help_of(*words):
    return CliRunner().invoke(kiln_app(), list(words)).output


def test_the_usual_names_are_flags_keys_variables_and_keywords(tmp_path):
    (config := tmp_path / "c.yaml").write_text("".join(f"{key}: {text}\n" for key, text in USUAL.items()))
    assert resolve_settings({}, {}, config) == MEANT
    assert resolve_settings({}, {f"KILN_{key.upper()}": text for key, text in USUAL.items()}) == MEANT
    assert settings_from_keywords(USUAL, {}) == MEANT
    flags = "--learning-rate .5 --output_dir o --num-workers=3 --max_grad_norm 2 --keep-weights last --nproc_per_node 4"
    assert parsed([*shlex.split(flags), "--fsdp"]) == MEANT
    assert list(read_space(["learning-rate=0.1,0.2", "max_grad_norm=1..2"], fixed=())) == ["lr", "max_grad_norm"]


def test_booleans_are_taken_as_transformers_takes_them():
    typed = "--lora True --pretrained false --gradient_checkpointing --model true --flip off --compile"
    meant = Settings(lora=True, pretrained=False, gradient_checkpointing=True, model="true", flip=False, compile=True)
    assert parsed(typed.split()) == meant
    script = ["mine.py", "--lora", "True", "--compile"]
    assert with_usual_booleans(["--tf32", "on", *script], KILN.commands["train"].params) == (["--tf32", "on"], script)


def test_a_variable_named_after_another_trainers_option_is_not_ignored_in_silence(tmp_path):
    result = run_kiln("train", "--data", "gone", cwd=tmp_path, status=2, KILN_GRADIENT_ACCUMULATION_STEPS="4")
    assert re.search(r"KILN_GRADIENT_ACCUMULATION_STEPS is not a setting.*\n.*--micro-batch-size", result.stderr)


def test_printed_flags_have_the_usual_names():
    assert as_flags({"max_grad_norm": 2, "fsdp": True, "lr": 1}) == ["--max-grad-norm", "2", "--fsdp", "--lr", "1"]


def test_two_spellings_must_agree(tmp_path):
    assert resolve_settings({}, {"KILN_LR": "0.1", "KILN_LEARNING_RATE": "1e-1"}).lr == 0.1
    with pytest.raises(InputError, match="KILN_LR and KILN_LEARNING_RATE"):
        resolve_settings({}, {"KILN_LR": "0.1", "KILN_LEARNING_RATE": "0.2"})
    with pytest.raises(InputError, match="two values"):
        settings_from_keywords({"lr": 1, "learning_rate": 2}, {})
    (config := tmp_path / "c.json").write_text('{"lr": 1, "learning-rate": 2}')
    with pytest.raises(InputError, match="lr twice"):
        resolve_settings({}, {}, config)


def test_a_flag_beats_every_spelling_of_its_variable_in_a_child_too():
    environ = as_variables({"lr": "0.5", "fsdp": "on"}, {"KILN_LEARNING_RATE": "0.1", "KILN_NO_FSDP": "1"})
    assert resolve_settings({}, environ) == Settings(lr=0.5, fsdp=True)


def test_warmup_steps_override_the_fraction():
    schedule = make_schedule(Toy(), Settings(max_steps=100, warmup=0.5, warmup_steps=4, lr=1))
    assert [schedule.lr(step) for step in (1, 2, 4, 5)] == [0.25, 0.5, 1, 1]
    assert "warmup" not in default_space(Settings(warmup_steps=0), is_text=False, fixed={"warmup_steps"})
    with pytest.raises(InputError, match="overrides"):
        read_space(["warmup=0..0.2"], fixed={"warmup_steps"})


def test_another_trainers_option_names_its_equivalent(tmp_path):
    assert "--checkpoint-every" in run_kiln("train", "--save_steps", 5, cwd=tmp_path, status=2).stderr
    with pytest.raises(InputError) as caught:
        settings_from_keywords({"gradient_accumulation_steps": 4}, {})
    assert "--micro-batch-size" in caught.value.fix


def test_equivalents_name_real_flags_and_hide_none():
    assert not EQUIVALENTS.keys() & KEYS.keys()
    named = {flag for advice in EQUIVALENTS.values() for flag in re.findall(r"--([\w-]+)", advice)}
    assert {flag.replace("-", "_") for flag in named} <= KEYS.keys()


def test_help_is_short_and_lists_only_the_usual_names():
    short, whole = help_of("train", "--help"), help_of("train", "--help-all")
    assert ("--learning-rate" in short, "--pin-memory" in short, "--pin-memory" in whole) == (True, False, True)
    assert not re.search(r"--(clip|keep|shard|processes)\s", whole)
    commands = [[name] for name in KILN.commands] + [["runs", name] for name in KILN.commands["runs"].commands]
    assert [words for words in commands if re.search(r"<(str|bool|int|list|path)", help_of(*words, "-h"))] == []


def test_the_version_is_the_distributions():
    version = tomllib.loads((RUNTIME / "pyproject.toml").read_text())["project"]["version"]
    assert help_of("--version") == help_of("train", "--version") == f"kiln {version}\n"
    assert kiln.__version__ == version


@pytest.mark.parametrize(("typed", "offered"), [("--learn", "--learning-rate"), ("--precision b", "bf16")])
def test_the_shell_completes_flags_and_choices(typed, offered):
    variables = {"COMP_WORDS": f"kiln train {typed}", "COMP_CWORD": str(len(typed.split()) + 1)}
    result = CliRunner().invoke(kiln_app(), prog_name="kiln", env=variables | {"_KILN_COMPLETE": "complete_bash"})
    assert result.output.split() == [offered]


def test_a_removed_name_is_refused_except_in_what_a_release_stored(tmp_path):
    with pytest.raises(InputError) as caught:
        settings_from_keywords({"clip": 2}, {})
    assert "--max-grad-norm" in caught.value.fix
    (stored := tmp_path / "settings.json").write_text('{"format": 1, "clip": 2, "shard": true}')
    assert resolve_settings({}, {}, stored) == Settings(max_grad_norm=2, fsdp=True)
    assert read_json(stored) == {"format": 1, "max_grad_norm": 2, "fsdp": True}


def test_a_task_that_sets_a_recipe_is_refused():
    task = Toy()
    task.recipe = Defaults(lr=5)
    with pytest.raises(InputError, match="sets recipe"):
        make_schedule(task, Settings())
