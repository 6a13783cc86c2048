"""`kiln eval`: loads the model, scores it or its generated answers on one device, and reports."""

import unicodedata
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from kiln.checkpoints.store import CheckpointStore, load_weights, require_same_weights, saved_tensors
from kiln.console import importing, phase
from kiln.data.batch import seed_globals
from kiln.data.discovery import DataPaths
from kiln.data.indexing import files_of, reading_of
from kiln.data.sampler import Unreadable
from kiln.data.sources import data_of
from kiln.data.tables import Row
from kiln.data.tables.conversation import Conversation, shared_length
from kiln.errors import InputError, KilnError, print_stderr
from kiln.inference.loading import add_adapter, answer_tokens, load_own_model, task_of
from kiln.inference.predict import require_free, writing_csv
from kiln.inference.predictors import Batching, answers_of, make_greedy
from kiln.inference.subject import Scoring, Subject, precision_for, scoring_task
from kiln.inference.trained_run import OWN, Prediction
from kiln.launch.rank import gpus_for
from kiln.plan import Measurements, make_plan
from kiln.settings import Settings
from kiln.settings.specs import CHAT
from kiln.system.machine import Machine
from kiln.tasks import Task
from kiln.tasks.causal_lm.attention import ordinary_attention
from kiln.tasks.causal_lm.model import CausalModel
from kiln.tasks.causal_lm.template import ChatTemplate
from kiln.tasks.models import lora
from kiln.tasks.models.layers import require_packages, size_of_model
from kiln.tasks.models.text_model import TextModel, quiet
from kiln.trainer.device import Device, explaining_device_errors
from kiln.trainer.engine import Engine
from kiln.trainer.evaluation import evaluate

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"(?V1)[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+"

_BATCH_SIZE = 32
_SCORES = ("exact_match", "rouge_l")
_TO_GENERATE = "use conversations, or a table with columns such as prompt and response."


def scored_answers(
    model: Any, source: CausalModel, rows: list[Row], *, batch_size: int, max_new_tokens: int | None
) -> Iterator[Prediction | Unreadable]:
    """`model` is the one that `source` has built."""
    assert source.chat
    template, tokenizer = source.chat.template, source.tokenizer
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    make_greedy(model.eval(), tokenizer, source.stop_ids)
    rows = list(map(_to_last_answer, rows))
    references = {id(row): _reference(row.conversation, template) for row in rows if row.conversation}
    # An answer that is cut off shorter than its reference could never match it.
    longest = max(map(len, tokenizer(list(references.values()), verbose=False)["input_ids"]))
    most = max_new_tokens or answer_tokens(model, tokenizer, at_least=2 * longest)
    batching = Batching(batch_size, may_grow=False, looks_ahead=True)
    with quiet(), ordinary_attention(model), phase("generating", "answers", len(rows)) as generating:
        for found in answers_of(model, template, rows, batching, most):
            generating.done += 1
            if isinstance(found, Prediction):
                reference = references[id(found.row)]
                fields = {"reference": reference, **compare(found.answer, reference)}
                found = replace(found, fields=found.fields | fields)
            yield found


def compare(answer: str, reference: str) -> dict[str, float]:
    """Reasoning is no part of an answer. ROUGE's own tokenizer would drop every letter beyond ASCII."""
    import regex
    from torchmetrics.functional.text.rouge import rouge_score

    answer, reference = (
        unicodedata.normalize("NFC", text.rpartition("</think>")[2].strip()) for text in (answer, reference)
    )
    rouge = rouge_score(
        answer,
        reference,
        rouge_keys="rougeL",
        normalizer=lambda text: unicodedata.normalize("NFKC", text).casefold(),
        tokenizer=lambda text: regex.findall(_WORD, text) or text.split(),
    )
    return {"exact_match": int(answer == reference), "rouge_l": round(rouge["rougeL_fmeasure"].item(), 6)}


def _to_last_answer(row: Row) -> Row:
    """What follows the last answer that counts has no reference."""
    whole = row.conversation
    assert whole
    answers = (at for at, turn in enumerate(whole.messages) if turn["role"] == "assistant" and turn.get("weight") != 0)
    cut = Conversation(whole.messages[: max(answers) + 1], whole.tools, whole.options)
    return row._replace(text=cut.question(), conversation=cut)


def _reference(whole: Conversation, template: ChatTemplate) -> str:
    """A tool call is compared as the chat template writes it."""
    answer = whole.messages[len(whole.prompt().messages) :]
    if not any(turn.get("tool_calls") for turn in answer):
        return "\n".join(turn["content"] for turn in answer).strip()
    prompt = template.render(template.adapted(whole.prompt()), add_generation_prompt=True)
    before, ids = (
        template.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        for text in (prompt, template.render(template.adapted(whole)))
    )
    return template.tokenizer.decode(ids[shared_length(before, ids) :], skip_special_tokens=True).strip()


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of the same names."""

    all_rows: bool = False
    generate: bool = False
    max_new_tokens: int | None = None
    out: Path | None = None


def evaluate_subject(subject: Subject, settings: Settings, machine: Machine, options: Options) -> dict[str, Any]:
    """The document of --json."""
    if options.generate:
        require_packages("chat", "torchmetrics")
        if subject.run.task not in CHAT:
            raise InputError(f"--generate needs a chat model, and {subject.name} is none.", "drop --generate.")
        if options.out:
            require_free(options.out)
    task: Task
    source = None
    with importing(), phase("loading the data and the model"):
        if subject.run.task == OWN:
            task, about = _custom_task(subject, settings)
        else:
            scoring, about = _built_in_task(subject, replace(settings, **subject.settings), machine, options)
            task, source = scoring.task, scoring.text_model
        if options.generate and about["objective"] not in CHAT:
            raise InputError(f"--generate needs answers to compare with, and {about['data']} has none.", _TO_GENERATE)
        seed_globals(subject.settings.get("seed", 0))  # a checkpoint leaves out what building gives again
        model = _model_of(task, subject, source)
    batch_size = settings.batch_size or task.eval_batch_size(on_gpu=bool(gpus_for(machine, settings.device)))
    workload = replace(size_of_model(model), batch_size=batch_size, needs_plain_layout=not task.takes_any_layout)
    precision = precision_for(settings, machine, prefers_bf16=task.evaluates_in_bf16)
    plain = replace(settings, precision=precision, compile=False, cuda_graphs=False, micro_batch_size=batch_size)
    plain = replace(plain, cudnn_autotune=False)  # one pass would not repay its trials
    plan, unreadable = make_plan(machine, plain, Measurements(workload=workload)), dict[str, str]()
    engine = Engine(task, model, device := Device(plan), plan.variant, lr=1)
    with closing(device.loader()) as loader, explaining_device_errors(lambda: engine.micro_batch.samples, machine):
        found = evaluate(
            engine,
            task.val_set,
            loader,
            batch_size=batch_size,
            before_batch=lambda batch: unreadable.update((each.name, each.cause) for each in batch.unreadable),
        )
    skipped = {
        "skipped": about.pop("skipped", 0) + len(unreadable),
        "unreadable": about.pop("unreadable", {}) | unreadable,
    }
    report = {"model": subject.name, **about, "samples": found.samples, **skipped, **found.results}
    if options.generate:
        with device.autocast(plan.variant):
            report |= _generated(model, scoring, subject, options, settings.batch_size or _BATCH_SIZE)
    return report


def _generated(model: nn.Module, scoring: Scoring, subject: Subject, options: Options, size: int) -> dict[str, Any]:
    source = scoring.text_model
    assert isinstance(source, CausalModel)
    rows, most = list(scoring.conversations), options.max_new_tokens
    try:
        results = list(scored_answers(model, source, rows, batch_size=size, max_new_tokens=most))
    except torch.cuda.OutOfMemoryError:
        raise KilnError("the GPU ran out of memory.", f"use a smaller --batch-size than {size}.") from None
    answers = [each for each in results if isinstance(each, Prediction)]
    unanswered = {each.name: each.cause for each in results if not isinstance(each, Prediction)}
    if not answers:
        name, cause = next(iter(unanswered.items()))
        raise InputError(f"no prompt could be answered, such as {name}: {cause}.", "lower --max-new-tokens.")
    if options.out:
        with writing_csv(options.out, subject.run, more=("reference", *_SCORES)) as write:
            for answer in answers:
                write(answer)
    return {
        **{name: float(np.mean([answer.fields[name] for answer in answers])) for name in _SCORES},
        "cut_off": sum(answer.is_cut_off for answer in answers),
        "unanswered": unanswered,
        "answers": [{"place": answer.row.place} | answer.to_json() for answer in answers],
    }


def _custom_task(subject: Subject, settings: Settings) -> tuple[Task, dict[str, Any]]:
    if settings.data:
        raise InputError("--data has no effect on a task of your own.", "drop it, and set the task's test_set.")
    task = task_of(subject.run)
    name = "val_set" if task.test_set is None else "test_set"
    if getattr(task, name) is None:
        raise InputError("the task has no test_set and no val_set.", "give it one.")
    task.val_set = getattr(task, name)
    return task, {"data": f"the task's {name}"}


def _built_in_task(
    subject: Subject, settings: Settings, machine: Machine, options: Options
) -> tuple[Scoring, dict[str, Any]]:
    if not settings.data:
        raise InputError("there is no dataset to evaluate on.", "add --data PATH.")
    *preferred, last = _splits_to_try(whole := data_of(settings))
    left_out = {}
    for found in preferred:
        try:
            scoring = scoring_task(subject, settings, found, machine, all_rows=True)  # a split of its own is held out
            scoring.data.require_real_labels("train")
            break
        except InputError as error:  # a test split often has no labels
            left_out = {"test split": f"not used: {error.cause}"}
            print_stderr(f"warning: the test split is not used, but {last.shown(last.train)}: {error.cause}")
    else:
        scoring = scoring_task(subject, settings, last, machine, all_rows=options.all_rows or last.train != whole.train)
    data = scoring.data
    samples = data.indexes["train"].samples
    read_as = reading_of([samples], has_encoding=bool(settings.encoding))
    read_as |= scoring.length_rows
    read_as |= {"rows": scoring.which_rows} if scoring.which_rows else {}
    return scoring, {
        "data": files_of(data, "train"),
        "objective": data.objective,
        "read_as": left_out | read_as | ({"labels": data.label_mapping} if data.label_mapping else {}),
        "skipped": samples.skipped,
        "unreadable": {each.name: each.cause for each in samples.unreadable},
    }


def _splits_to_try(found: DataPaths) -> list[DataPaths]:
    """Of a folder with splits: the test split; or else the validation split, or the rows that were held out."""
    places = [found.test, found.val or found.train] if Path(found.source.place).is_dir() else [found.train]
    return [found.only(place) for place in places if place]


def _model_of(task: Task, subject: Subject, source: TextModel | None) -> nn.Module:
    if subject.run.task == OWN and not subject.checkpoint:
        loaded = load_own_model(task, subject.run)
        for weight in loaded.parameters():  # the engine builds an optimizer, and peft loads an adapter frozen
            weight.requires_grad_(weight.is_floating_point())
        return loaded
    model: Any = task.build_model()
    if subject.checkpoint:
        weights = CheckpointStore(subject.checkpoint.parent).read(subject.checkpoint.name).validated_weights
        if task.rebuilds_frozen:  # what --freeze left out is as it was built
            weights = saved_tensors(model) | weights
        require_same_weights(model, weights)
        load_weights(model, weights)
    elif subject.adapter:
        lora.load_adapter(model, subject.adapter)
    elif subject.run.adapter and source:
        add_adapter(model, subject.run.adapter, new_weights=source._new_weights)
        model.get_input_embeddings().requires_grad_()  # the engine builds an optimizer
    return model
