"""The time outside the training steps, against the plain library call: `python -m benchmarks.latency [CASE…]`.

The index cases time tokenizing a dataset into the cache, against the tokenizer alone on the same texts. The others time
a command on a small and a large input, each in a new process, on a GPU if there is one. A model is a hub name or a
folder, of which only the config and the tokenizer are used. Data and models that are not given are generated.
"""

import argparse
import compileall
import io
import json
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.latency import inputs, peers
from benchmarks.processes import CHECKOUT, run
from benchmarks.report import lengthen
from kiln.system import environment
from kiln.system.machine import probe

_KILN = [sys.executable, "-m", "kiln"]
_TEXTS_AT_ONCE = 1000


@dataclass(frozen=True)
class Command:
    ours: str
    """IN stands for the input. So it does in `peer`, which is a function of peers.py with its arguments."""
    peer: str
    kind: str
    small: int
    large_on_cpu: int
    large_on_gpu: int


_TOKENS = f"--max-new-tokens {peers.NEW_TOKENS}"
COMMANDS = {
    "predict-text": Command("predict text IN", "classify_texts text IN", "texts.tsv", 8, 512, 20_000),
    "predict-images": Command("predict image IN", "classify_images image IN", "images", 8, 200, 3000),
    "predict-chat": Command(f"predict chat IN {_TOKENS}", "answer_prompts chat IN", "prompts.txt", 1, 96, 256),
    "eval-text": Command("eval text --data IN", "score_texts text IN", "texts.tsv", 8, 512, 20_000),
    "eval-images": Command("eval image --data IN", "score_images image IN", "images", 8, 200, 3000),
    "chat": Command(f"chat chat --temperature 0 {_TOKENS}", "chat chat IN", "prompts.txt", 1, 8, 8),
    "data-text": Command("data IN", "read_table IN", "texts.tsv", 100, 200_000, 200_000),
    "data-chat": Command("data IN", "read_lines IN", "chats.jsonl", 100, 30_000, 30_000),
    "report": Command("report IN", "read_lines IN/events.jsonl", "run", 100, 300_000, 300_000),
    "runs-list": Command("runs list IN", "read_summaries IN", "runs", 1, 1000, 1000),
}
INDEXES = {"index-chat": 30_000, "index-text": 100_000, "index-plain": 30_000}


class Workplace:
    """The current folder, in which inputs and runs are written when they are first needed."""

    def __init__(self, given: argparse.Namespace) -> None:
        self.given = given

    def input(self, kind: str, count: int) -> str:
        path, given = Path(f"{count}-{kind}"), self.given
        writers = {
            "texts.tsv": lambda: inputs.write_texts(path, count, given.texts),
            "images": lambda: inputs.write_images(path, count, given.photos),
            "prompts.txt": lambda: inputs.write_prompts(path, count, given.chats),
            "chats.jsonl": lambda: inputs.write_chats(path, count, given.chats),
            "run": lambda: lengthen(shutil.copytree(self.run("digits"), path) / "events.jsonl", count),
            "runs": lambda: inputs.copy_runs(self.run("digits"), path, count),
        }
        if not path.exists():
            writers[kind]()
        return str(path)

    def run(self, name: str) -> Path:
        path, given = Path(name), self.given
        writers = {
            "text": lambda: inputs.write_text_run(path, given.text_model),
            "chat": lambda: inputs.write_chat_run(path, given.chat_model, with_weights=True),
            "tokenizer": lambda: inputs.write_chat_run(path, given.chat_model, with_weights=False),
            "image": lambda: inputs.write_image_run(path),
            "digits": lambda: run([*_KILN, "train", "--out", path], cwd=Path.cwd()),
        }
        if name in writers and not path.exists():
            writers[name]()
        return path


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time in this process and its children. The cache is empty."""

    def now() -> tuple[float, float]:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return time.perf_counter(), sum(usage.ru_utime + usage.ru_stime for usage in usages)

    shutil.rmtree("cache", ignore_errors=True)
    before, _, after = now(), work(), now()
    return after[0] - before[0], after[1] - before[1]


def compare(name: str, count: int, ours: Callable[[], object], peer: Callable[[], object], rounds: int) -> None:
    """They take turns. Each figure is the median of the rounds."""
    found, cells = [(timed(ours), timed(peer)) for _ in range(rounds)], []
    for clock in range(2):
        pairs = [(own[clock], theirs[clock]) for own, theirs in found]
        cells += [f"{median(seconds):.2f}" for seconds in zip(*pairs, strict=True)]
        cells.append(f"{median(own / theirs for own, theirs in pairs):.2f}×")
    print(f"| {name} | {count:,} | {' | '.join(cells)} |", flush=True)


def index_case(name: str, place: Workplace, count: int) -> tuple[Callable[[], object], Callable[[], object]]:
    from kiln.data.tables import Layout, open_table
    from kiln.data.tokens import index_conversations, index_text
    from kiln.settings import Settings
    from kiln.tasks.causal_lm.model import CausalModel, Placement
    from kiln.tasks.text import TextClassifier

    path = place.input("texts.tsv" if name == "index-text" else "chats.jsonl", count)
    if name == "index-text":
        model = TextClassifier(Settings(model=str(place.run("text").absolute())))
        texts = [row["text"] for row in peers.read_table(path)]
        index = partial(index_text, open_table(Path(path), Layout()), model.encoder())
    else:
        objective = "sft" if name == "index-chat" else "causal-lm"
        model = CausalModel(Settings(model=str(place.run("tokenizer").absolute()), objective=objective), Placement())
        chats = [row["messages"] for row in peers.read_lines(path)]
        if model.chat:
            texts = model.tokenizer.apply_chat_template(chats, tokenize=False)
            index = partial(index_conversations, open_table(Path(path), Layout(chat=objective)), model.chat_encoder())
        else:
            texts = [turns[-1]["content"] for turns in chats]
            Path("plain.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))
            index = partial(index_text, open_table(Path("plain.jsonl"), Layout(labelled=False)), model.encoder())

    def tokenize() -> None:
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            model.tokenizer(
                texts[first : first + _TEXTS_AT_ONCE], add_special_tokens=name == "index-text", verbose=False
            )

    return partial(index, Path("cache")), tokenize


def command_case(command: Command, place: Workplace, count: int) -> tuple[Callable[[], object], Callable[[], object]]:
    path = place.input(command.kind, count)
    ours, peer = (words.replace("IN", path).split() for words in (command.ours, command.peer))
    place.run(peer[1])
    typed = path if ours[0] == "chat" else os.devnull
    if place.given.warm:
        return partial(_here, partial(_kiln, ours), typed), partial(_here, partial(getattr(peers, peer[0]), *peer[1:]))
    programs = ["sh", "-c", f'exec "$@" < {typed}', "sh", *_KILN, *ours], [sys.executable, "-m", peers.__name__, *peer]
    return partial(run, programs[0], cwd=Path.cwd()), partial(run, programs[1], cwd=Path.cwd())


def _kiln(arguments: list[str]) -> None:
    from kiln.cli import kiln_app

    kiln_app()(arguments, standalone_mode=False)


def _here(work: Callable[[], object], typed: str = os.devnull) -> None:
    with (
        Path(typed).open() as lines,
        Path(os.devnull).open("w") as nowhere,
        mock.patch("sys.stdin", lines),
        redirect_stdout(nowhere),
        redirect_stderr(io.StringIO()),
    ):
        work()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases, path = [*INDEXES, *COMMANDS], lambda text: Path(text).absolute()
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases)}; default: all")
    parser.add_argument("--texts", type=path, help="lines of a text, a tab and the label 0 or 1, such as SST-2")
    parser.add_argument("--chats", type=path, help="a JSON array in Alpaca's layout")
    parser.add_argument("--photos", type=path, help="a folder of JPEGs")
    for kind in ("text", "chat"):
        parser.add_argument(f"--{kind}-model", type=lambda name: str(path(name)) if Path(name).exists() else name)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the large inputs")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument(
        "--warm", action="store_true", help="time only the large input, in this process, after a warm-up"
    )
    given = parser.parse_args()
    if unknown := set(given.cases) - set(cases):
        parser.error(f"there is no case {min(unknown)}")
    environment.prepare()
    compileall.compile_dir(CHECKOUT / "runtime", quiet=1)  # as in an image, and as the libraries are
    machine, place = probe(), Workplace(given)
    print(f"{machine.cpus:g} CPUs ({machine.cpu_name}), {machine.gpus[0].name if machine.gpus else 'no GPU'}\n")
    print("| Case | Inputs | Seconds | Library's | Ratio | CPU seconds | Library's | Ratio |\n|" + " --- |" * 8)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ |= {"KILN_CACHE": f"{folder}/cache", "KILN_PROGRESS_AFTER": "inf"}
        for name in given.cases or cases:
            if name in INDEXES:
                count = round(INDEXES[name] * given.scale)
                compare(name, count, *index_case(name, place, count), given.rounds)
                continue
            command = COMMANDS[name]
            small = command_case(command, place, command.small)
            if given.warm:
                list(map(timed, small))
            else:
                compare(name, command.small, *small, given.rounds)
            count = max(
                command.small, round((command.large_on_gpu if machine.gpus else command.large_on_cpu) * given.scale)
            )
            compare(name, count, *command_case(command, place, count), given.rounds)


if __name__ == "__main__":
    main()
