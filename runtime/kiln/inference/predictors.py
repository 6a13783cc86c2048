"""Predicts for images and texts, or generates text from prompts, with the preprocessing of validation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from kiln.data.loader import Loader
from kiln.data.sampler import Unreadable, sequential_batches
from kiln.data.tables import Row
from kiln.data.tables.conversation import Conversation, Malformed
from kiln.data.tokens import in_parts
from kiln.data.vision.augment import ImageTransform
from kiln.data.vision.dataset import ImageSource, LabeledImages
from kiln.data.vision.decoding import ALL_BITS
from kiln.inference.loading import (
    answer_tokens,
    load_image_model,
    load_on,
    normalized,
    objective_of,
    prompt_ids,
    room_for_prompts,
    stop_tokens,
    template_of,
)
from kiln.inference.trained_run import Prediction, TrainedRun
from kiln.tasks.causal_lm.template import ChatTemplate
from kiln.tasks.models.layers import compute_first_token_only, is_well_known, padding_side, takes_ready_masks
from kiln.tasks.models.text_model import length_limit, takes_token_types

Texts = Iterable[Row | Unreadable]
Results = Iterator[Prediction | Unreadable]
_Result = TypeVar("_Result")
_MOST_SHORT_TEXTS, _LONGEST = 256, 512
_BATCHES_SORTED, _BATCHES_OF_PROMPTS_SORTED = 16, 4
"""Their results appear together, and generating takes long."""


def predict_images(
    run: TrainedRun, found: Iterable[Row | Unreadable], *, device: str, batch_size: int, workers: int
) -> Iterator[Prediction | Unreadable]:
    rows = []
    for item in found:
        if isinstance(item, Unreadable):
            yield item
        else:
            rows.append(item)
    model, objective, paths = load_image_model(run).to(device), objective_of(run), [row.text for row in rows]
    transform = ImageTransform(size=run.description["image_size"], center=run.description["centre_crop"])
    bits = run.description.get("bit_depth", ALL_BITS)
    source = ImageSource(LabeledImages(paths, np.zeros(len(paths), np.int64), bits=bits), transform)
    remaining = iter(rows)
    with closing(Loader(workers=workers, prefetch=2)) as loader:
        for batch in loader.batches(source, sequential_batches(len(paths), batch_size)):
            with torch.inference_mode():
                predicted = objective.predict(model(normalized(batch.tensors["pixels"].to(device), run)))
            yield from batch.unreadable
            for fields, weight in zip(predicted, batch.weights.tolist(), strict=True):
                row = next(remaining)
                if weight:
                    yield Prediction(row, fields)


@dataclass(frozen=True)
class Batching:
    size: int
    may_grow: bool
    """Whether a classifier's batch may hold more texts, in the memory that `size` of the longest would take."""
    looks_ahead: bool

    def windows(self, texts: Texts, rows: int) -> Iterator[tuple[list[Row], list[Unreadable]]]:
        """The rows that are sorted together."""
        remaining = iter(texts)
        while items := list(islice(remaining, rows if self.looks_ahead else self.size)):
            yield (
                [item for item in items if isinstance(item, Row)],
                [item for item in items if not isinstance(item, Row)],
            )


def predict_texts(run: TrainedRun, texts: Texts, batching: Batching, *, device: str) -> Results:
    (model, tokenizer), objective = load_on(run, device), objective_of(run)
    length = run.description.get("max_length") or min(length_limit(model.config, tokenizer) or _LONGEST, _LONGEST)
    if not run.knows_its_data and not is_well_known(model):
        probe = tokenizer("a few words")["input_ids"]
        tokenizer.padding_side = padding_side(model, probe, tokenizer.pad_token_id)
    end = model.config.is_encoder_decoder and tokenizer.eos_token
    token_types = (run.takes_pairs or not run.knows_its_data) and takes_token_types(model.config, tokenizer)
    options = {"truncation": True, "max_length": length, "return_token_type_ids": token_types}
    options["return_attention_mask"] = False
    most, has_ready_masks = _MOST_SHORT_TEXTS if batching.may_grow else batching.size, takes_ready_masks(model)
    compute_first_token_only(model)

    def cleaned(text: str | None) -> str:
        """As in training: an encoder-decoder's classifier expects the same number of EOS tokens in every text."""
        return (text or "").replace(end, " ") if end else text or ""

    def encoded(rows: list[Row]) -> Iterator[tuple[list[int], ...]]:
        for part in in_parts(rows):  # the tokenizer holds all tokens of a long text, even if it truncates it
            for is_single, group in groupby(part, lambda row: row.pair is None):
                texts, pairs = zip(*((cleaned(row.text), cleaned(row.pair)) for row in group), strict=True)
                found = tokenizer(list(texts), None if is_single else list(pairs), **options)
                yield from zip(found["input_ids"], found["token_type_ids" if token_types else "input_ids"], strict=True)

    @torch.inference_mode()
    def logits_of(batch: list[tuple[list[int], ...]]) -> Iterable[Tensor]:
        ids, types = zip(*batch, strict=True)
        inputs = _inputs(tokenizer, ids, device)
        if token_types:
            inputs["token_type_ids"] = _padded(types, tokenizer.pad_token_type_id, tokenizer.padding_side, device)
        if has_ready_masks:  # Transformers would wait for the GPU to look for padding
            inputs["attention_mask"] = inputs["attention_mask"].bool()[:, None, None, :]
        return model(**inputs).logits.unbind()

    for rows, unreadable in batching.windows(texts, most * _BATCHES_SORTED):
        yield from unreadable
        if tokens := list(encoded(rows)):
            logits = _by_length(logits_of, tokens, lambda longest: min(most, batching.size * max(1, length // longest)))
            yield from map(Prediction, rows, objective.predict(torch.stack(logits).float()))


def generate_texts(run: TrainedRun, texts: Texts, batching: Batching, *, device: str, max_new_tokens: int) -> Results:
    model, tokenizer = load_on(run, device)
    make_greedy(model, tokenizer, stop_tokens(model, tokenizer))
    room = room_for_prompts(model, tokenizer, max_new_tokens)
    for rows, unreadable in batching.windows(texts, batching.size * _BATCHES_OF_PROMPTS_SORTED):
        yield from unreadable
        if rows:
            prompts = tokenizer([row.text for row in rows], truncation=True, max_length=room)["input_ids"]
            answers = _generated(model, tokenizer, prompts, batching.size, max_new_tokens)
            for row, prompt, answer in zip(rows, prompts, answers, strict=True):
                yield Prediction(row, {"text": _new_text(tokenizer, prompt, answer)})


def answer_prompts(
    run: TrainedRun, texts: Texts, batching: Batching, *, device: str, max_new_tokens: int | None
) -> Results:
    model, tokenizer = load_on(run, device)
    make_greedy(model, tokenizer, stop_tokens(model, tokenizer))
    most = max_new_tokens or answer_tokens(model, tokenizer)
    return answers_of(model, template_of(run, tokenizer), texts, batching, most)


def answers_of(model: Any, template: ChatTemplate, texts: Texts, batching: Batching, most: int) -> Results:
    """Each text is a message from the user. Of a conversation, the last answer is generated anew."""
    tokenizer, stops = template.tokenizer, model.generation_config.eos_token_id or ()
    room = room_for_prompts(model, tokenizer, most)
    for rows, unreadable in batching.windows(texts, batching.size * _BATCHES_OF_PROMPTS_SORTED):
        yield from unreadable
        asked, prompts = [], []
        for row in rows:
            whole = row.conversation or Conversation([{"role": "user", "content": row.text}])
            try:
                if len(ids := prompt_ids(template, whole.prompt())) > room:
                    raise Malformed(f"it has {len(ids):,} tokens, and the model has room for {room:,}")
                asked.append(row)
                prompts.append(ids)
            except Malformed as fault:
                yield Unreadable(row.place, str(fault))
        for row, answer in zip(asked, _generated(model, tokenizer, prompts, batching.size, most), strict=True):
            end = next((at for at, token in enumerate(answer) if token in stops), None)
            text = tokenizer.decode(answer[:end], skip_special_tokens=True)
            yield Prediction(row, {"text": text.strip()}, continues_input=False, is_cut_off=end is None)


def _generated(model: Any, tokenizer: Any, prompts: list[list[int]], size: int, most: int) -> list[list[int]]:
    def generate(batch: list[tuple[list[int], ...]]) -> list[list[int]]:
        inputs = _inputs(tokenizer, [ids for (ids,) in batch], model.device)
        return model.generate(**inputs, max_new_tokens=most)[:, inputs["input_ids"].shape[1] :].tolist()

    return _by_length(generate, [(ids,) for ids in prompts], lambda longest: size)


def _by_length(
    compute: Callable[[list[tuple[list[int], ...]]], Iterable[_Result]],
    samples: list[tuple[list[int], ...]],
    size_for: Callable[[int], int],
) -> list[_Result]:
    """A result for each sample, whose first item is its token IDs. `size_for` takes the length of a batch's longest."""
    order, results = sorted(range(len(samples)), key=lambda at: -len(samples[at][0])), dict[int, _Result]()
    while (done := len(results)) < len(samples):
        batch = order[done : done + size_for(max(1, len(samples[order[done]][0])))]
        results.update(zip(batch, compute([samples[at] for at in batch]), strict=True))
    return [results[at] for at in range(len(samples))]


def _inputs(tokenizer: Any, ids: Sequence[list[int]], device: str) -> dict[str, Tensor]:
    return {
        "input_ids": _padded(ids, tokenizer.pad_token_id, tokenizer.padding_side, device),
        "attention_mask": _padded([[1] * len(row) for row in ids], 0, tokenizer.padding_side, device),
    }


def _padded(rows: Sequence[list[int]], value: int, side: str, device: str) -> Tensor:
    """The tokenizer's own `pad` would take longer than a GPU takes for the batch."""
    width = max(map(len, rows))
    padded = np.full((len(rows), width), value, np.int64)
    for line, row in zip(padded, rows, strict=True):
        line[slice(width - len(row), None) if side == "left" else slice(len(row))] = row
    return torch.from_numpy(padded).to(device, non_blocking=True)


def make_greedy(model: Any, tokenizer: Any, stops: list[int]) -> None:
    """A pretrained model's generation config may sample or penalize repetition."""
    from transformers import GenerationConfig

    tokenizer.padding_side = tokenizer.truncation_side = "left"  # generation continues from the prompt's end
    model.generation_config = GenerationConfig(
        do_sample=False, use_cache=True, eos_token_id=stops or None, pad_token_id=tokenizer.pad_token_id
    )


def _new_text(tokenizer: Any, prompt: list[int], answer: list[int]) -> str:
    """Sliced from the full text, since some tokenizers drop the space before the first word that they decode."""
    whole, before, new = (
        tokenizer.decode(part, skip_special_tokens=True) for part in (prompt + answer, prompt, answer)
    )
    return whole[len(before) :] if whole.startswith(before) else new
