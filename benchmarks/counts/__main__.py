"""Counts what a training step asks of a GPU, for `train` and its peers: `python -m benchmarks.counts [WORK…]`.

It needs no GPU or network: full-size models run in the emulator's counting mode. The figures are counts, not speed.
Each work prints its table and its targets. The exit status is 1 if a target is missed.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

from benchmarks.chat.__main__ import AS_THE_PEER, LONGEST_CHAT
from benchmarks.counts import language_models
from benchmarks.processes import run
from benchmarks.speed.__main__ import prepare
from benchmarks.speed.works import WORKLOADS
from tests.emulator.machine import Machine, cache_folder

_GIB = 2**30
_PLAN = "precision", "micro_batch_size", "gradient_checkpointing", "compile", "cuda_graphs"
_CHAT_RUN_STEPS, _CHAT_BATCH_SIZE = 1000, 8
_HEADER = (
    "| Contender | Launches | In graphs | Syncs | TFLOP | GiB between ranks | Peak GiB | Reserved GiB |\n"
    "| --- | --- | --- | --- | --- | --- | --- | --- |"
)
Target = tuple[str, bool]


@dataclass(frozen=True)
class Counted:
    """What benchmarks/counts/probe.py found."""

    steps: list[dict]
    summary: dict | None = None
    parameters: int = 0
    estimate: int = 0

    def steady(self, name: str) -> float:
        """The mean over the second half of the steps, without those that capture a graph or follow a validation."""
        later = self.steps[len(self.steps) // 2 :]
        plain = [step for step in later if not step["captures"] and not step.get("follows_validation")]
        return mean(step[name] for step in plain or later)

    def most(self, name: str) -> int:
        return max(step[name] for step in self.steps)

    @property
    def launches(self) -> float:
        """All that the host puts on a stream: kernels, graphs and copies."""
        return sum(map(self.steady, ("launches", "replays", "uploads", "downloads")))

    def row(self, name: str) -> str:
        cells = [f"{self.launches:,.0f}", f"{self.steady('replayed_launches'):,.0f}", f"{self.steady('syncs'):.3g}"]
        cells += [f"{self.steady('flops') / 1e12:.3g}", f"{self.steady('exchanged_bytes') / _GIB:.3g}"]
        cells += [f"{self.most(memory) / _GIB:.2f}" for memory in ("peak", "reserved")]
        return f"| {name} | {' | '.join(cells)} |"


@dataclass(frozen=True)
class Bench:
    """Where one work's contenders run."""

    name: str
    folder: Path
    peers: Path | None

    def count(self, contender: str, command: list, steps: int, machine: Machine) -> Counted:
        """`command` is a module and its arguments. Prints the contender's row."""
        kept = self.peers / f"{self.name} {contender}.json" if self.peers and command[0] != "kiln" else None
        report = kept.read_text() if kept and kept.exists() else self._run(command, steps, machine)
        if kept:
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(report)
        found = Counted(**json.loads(report))
        print(found.row(contender), flush=True)
        for choice in _PLAN if found.summary else ():
            print(f"    {choice}: {{value}} ({{reason}})".format(**found.summary["plan"][choice]), file=sys.stderr)
        return found

    def _run(self, command: list, steps: int, machine: Machine) -> str:
        ranks = ["-m", "torch.distributed.run", f"--nproc-per-node={machine.count}", "--master-addr=127.0.0.1"]
        probe = [*ranks * (machine.count > 1), "-m", "benchmarks.counts.probe", steps]
        variables = replace(machine, counting=True, inductor=True).variables() | {"USE_HUB_KERNELS": "0"}
        # Compiling takes most of the benchmark's time, and changes no count.
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "compiled")
        (report := self.folder / "counts.json").unlink(missing_ok=True)
        run([sys.executable, *probe, *command], cwd=self.folder, **variables)
        return report.read_text()


def classifier(name: str, steps: int, peer_steps: int, bench: Bench, **sizes: int) -> Iterator[Target]:
    work = replace(next(work for work in WORKLOADS if work.name == name), **sizes)
    contest = prepare(work, bench.folder / "data", SimpleNamespace(photos=None, sst2=None, pretrained=False))
    ours, peer = (
        bench.count(contender, contest.module_and_arguments(contender, 0), length, Machine("4090"))
        for contender, length in (("torchkiln", steps), ("hand-tuned", peer_steps))
    )
    yield f"no sync: {ours.steady('syncs'):.2g} in a step", not ours.steady("syncs")
    yield f"a tenth of the peer's launches: {ours.launches / peer.launches:.3f}", ours.launches <= peer.launches / 10


def _chat(folder: Path, size: str, *flags: str, batch_size: int = _CHAT_BATCH_SIZE) -> list:
    model = folder / size if (folder / size).exists() else language_models.write_model(folder / size, size)
    same = ["--fresh", "--out=run", "--data=train.json", "--val=val.json", f"--max-length={LONGEST_CHAT}"]
    same += ["--sample-answers=0"]  # they are no part of a step, and each token is a pass through the model
    return ["kiln", "train", f"--model={model}", f"--batch-size={batch_size}", *same, *AS_THE_PEER, *flags]


def lora(bench: Bench) -> Iterator[Target]:
    batches, machine = (
        language_models.write_mixed_chats(bench.folder, _CHAT_RUN_STEPS, _CHAT_BATCH_SIZE),
        Machine("4090"),
    )
    ours = bench.count("torchkiln", _chat(bench.folder, "1.5B", "--lora"), 400, machine)
    batches, rank = (
        batches[: len(ours.steps)],
        json.loads((bench.folder / "run/settings.json").read_text())["lora_rank"],
    )
    if [step["tokens"] for step in ours.steps] != [sum(map(language_models.tokens_of, batch)) for batch in batches]:
        raise SystemExit("train saw other batches than the benchmark expects, so their FLOPs cannot be compared")
    replayed = [not step["captures"] and step["replayed_launches"] > 9 * step["launches"] for step in ours.steps]
    shares = ", ".join(f"{mean(replayed[:steps]):.1%} of the first {steps}" for steps in (200, len(replayed)))
    yield f"90% of the steps replayed from graphs: {shares}", mean(replayed) >= 0.9
    ratios = [
        (step["flops"], language_models.unpadded_flops("1.5B", batch, rank))
        for step, batch in zip(ours.steps, batches, strict=True)
    ]
    flops = sum(done for done, _ in ratios) / sum(needed for _, needed in ratios)
    yield f"FLOPs within 1.15× of unpadded samples: {flops:.3f}×", flops <= 1.15
    (bench.folder / "run/summary.json").write_text(json.dumps(ours.summary))  # from which TRL takes its batches
    default = bench.count("TRL, default", ["benchmarks.chat.peer", "run", "default", 6], 6, machine)
    peak = ours.most("peak") / default.most("peak")
    yield f"at most 0.6 of TRL's default peak: {peak:.2f}", peak <= 0.6
    larger = replace(machine, mib=80 * 1024)  # the longest batch takes it more than 24 GB
    bench.count("TRL, padding-free, with 80 GB", ["benchmarks.chat.peer", "run", "padding-free", 6], 6, larger)


def qlora(bench: Bench) -> Iterator[Target]:
    language_models.write_mixed_chats(bench.folder, _CHAT_RUN_STEPS, _CHAT_BATCH_SIZE)
    ours = bench.count("torchkiln", _chat(bench.folder, "8B", "--quantize=nf4"), 12, Machine("4090"))
    yield f"QLoRA on 8B runs on 24 GB: memory ran out {ours.most('ooms')} times", not ours.most("ooms")


def fsdp(bench: Bench) -> Iterator[Target]:
    machine = Machine("a100", count=8)
    language_models.write_equal_chats(bench.folder, 200 * machine.count, LONGEST_CHAT)
    ours = bench.count("torchkiln", _chat(bench.folder, "7B", "--fsdp", batch_size=2 * machine.count), 2, machine)
    yield f"a full 7B runs on 8 × 80 GB: memory ran out {ours.most('ooms')} times", not ours.most("ooms")
    moved = round(ours.steady("exchanged_bytes") / ours.steady("passes") / ours.parameters, 2)
    yield f"at most 8 bytes a parameter in a micro-batch: {moved}", moved <= 8
    yield _estimate_target("7B --fsdp", ours)


def _estimate_target(name: str, ours: Counted) -> Target:
    ratio = ours.estimate / ours.most("peak")
    return f"the estimate within 10% of the peak, for {name}: {ratio:.3f}", abs(ratio - 1) <= 0.1


def estimate(bench: Bench) -> Iterator[Target]:
    """It is of an eager micro-batch of the longest sample, which adds to the gradients of an earlier one."""
    language_models.write_equal_chats(bench.folder, 8, LONGEST_CHAT)
    eager = "--micro-batch-size=1", "--compile=off", "--cuda-graphs=off"
    for size, checkpointing, *flags in (
        ("1.5B", "off", "--lora"),
        ("1.5B", "on", "--lora"),
        ("1.5B", "off"),
        ("1.5B", "on"),
        ("8B", "off", "--lora"),
        ("8B", "on", "--quantize=nf4"),
    ):
        name = " ".join([size, *flags, f"--gradient-checkpointing={checkpointing}"])
        command = _chat(bench.folder, *name.split(), *eager, batch_size=2)
        yield _estimate_target(name, bench.count(name, command, 2, Machine("a100")))


def advice(bench: Bench) -> Iterator[Target]:
    """Asks for a full fine-tune that does not fit, and follows each fix that it is refused with."""
    language_models.write_equal_chats(bench.folder, 6, LONGEST_CHAT)
    for size, machine in ("1.5B", Machine("4090")), ("8B", Machine("4090")):
        try:
            bench.count(size, _chat(bench.folder, size, batch_size=2), 2, machine)
            raise SystemExit(f"{size} fits, so there is no advice to follow")
        except ChildProcessError as refusal:
            fixes = " ".join(str(refusal).partition("fix:")[2].split()).rstrip(".").split("; or ")
        for fix in fixes:
            flags = re.findall(r"--[\w-]+(?: (?!and\b)\w[\w-]*)?", fix)
            gigabytes = re.search(r"a GPU with (\d+) GB", fix)
            # A card shows CUDA at least 92% of its nominal memory.
            other = replace(machine, mib=int(int(gigabytes[1]) * 1024 * 0.92)) if gigabytes else machine
            try:
                command = _chat(bench.folder, size, *" ".join(flags).split(), batch_size=2)
                yield f"{size}: {fix}", not bench.count(f"{size}: {fix}", command, 2, other).most("ooms")
            except ChildProcessError as failure:
                yield f"{size}: {fix}: {failure}", False


WORKS = {
    # A tenth of the photos for ten times the epochs: the same plan, and less to decode before the steady epochs.
    "resnet50": partial(classifier, "resnet50-128", 18, 6, samples=1536, epochs=25, val_samples=32),
    "bert": partial(classifier, "bert-sst2", 100, 40),
    **{work.__name__: work for work in (lora, qlora, fsdp, estimate, advice)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"{', '.join(WORKS)} (default: all)")
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="keep the peers' counts here, and reuse them")
    options = parser.parse_args()
    names = options.works or list(WORKS)
    if unknown := set(names) - set(WORKS):
        parser.error(f"there is no work {min(unknown)}; choose from {', '.join(WORKS)}")
    all_met = True
    for name in names:
        print(f"\n{name}, on torch {metadata.version('torch')}\n\n{_HEADER}", flush=True)
        targets: list[Target] = []
        with tempfile.TemporaryDirectory() as folder:
            try:
                targets.extend(WORKS[name](Bench(name, Path(folder), options.peers)))
            except ChildProcessError as failure:
                targets.append((str(failure), False))
        print("", *(f"{'met' if is_met else 'MISSED'}: {target}" for target, is_met in targets), sep="\n", flush=True)
        all_met &= all(is_met for _, is_met in targets)
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
