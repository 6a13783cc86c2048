"""Predicts for texts, or generates text from prompts."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from kiln.data.loading.source import Unreadable
from kiln.data.tables import Row
from kiln.data.tables.chat.conversation import Conversation, Malformed
from kiln.inference.generation import answer_tokens, load_on, prompt_ids, room_for_prompts, stop_tokens, template_of
from kiln.inference.loading import encoded, objective_of
from kiln.inference.predict.results import Prediction
from kiln.inference.trained_run import TrainedRun
from kiln.tasks.models.token_types import takes_token_types

Texts = Iterable[Row | Unreadable]


def predict_texts(run: TrainedRun, texts: Texts, *, device: str, batch_size: int) -> Iterator[Prediction | Unreadable]:
    (model, tokenizer), objective = load_on(run, device), objective_of(run)
    end = model.config.is_encoder_decoder and tokenizer.eos_token
    token_types = run.takes_pairs and takes_token_types(model.config, tokenizer)

    def cleaned(text: str | None) -> str:
        """As in training: an encoder-decoder's classifier expects the same number of EOS tokens in every text."""
        return (text or "").replace(end, " ") if end else text or ""

    for batch, unreadable in _batches(texts, batch_size):
        yield from unreadable
        if batch:
            firsts, pairs = [cleaned(row.text) for row in batch], [cleaned(row.pair) for row in batch]
            length = run.description["max_length"]
            tokens = encoded(
                tokenizer, firsts, length, pairs=pairs if run.takes_pairs else None, token_types=token_types
            )
            with torch.inference_mode():
                logits = model(**_on(device, tokens)).logits
            yield from map(Prediction, batch, objective.predict(logits.float()))


def generate_texts(
    run: TrainedRun, texts: Texts, *, device: str, batch_size: int, max_new_tokens: int
) -> Iterator[Prediction | Unreadable]:
    model, tokenizer = load_on(run, device)
    tokenizer.padding_side = tokenizer.truncation_side = "left"  # generation continues from the prompt's end
    _make_greedy(model, tokenizer)
    room = room_for_prompts(model, tokenizer, max_new_tokens)
    for batch, unreadable in _batches(texts, batch_size):
        yield from unreadable
        if batch:
            tokens = _on(device, encoded(tokenizer, [row.text for row in batch], room))
            rows = model.generate(**tokens, max_new_tokens=max_new_tokens).tolist()
            for prompt, row in zip(batch, rows, strict=True):
                yield Prediction(prompt, {"text": _new_text(tokenizer, row, tokens["input_ids"].shape[1])})


def answer_prompts(
    run: TrainedRun, texts: Texts, *, device: str, batch_size: int, max_new_tokens: int | None
) -> Iterator[Prediction | Unreadable]:
    """Each text is a message from the user. Of a conversation, the last answer is generated anew."""
    model, tokenizer = load_on(run, device)
    _make_greedy(model, tokenizer)
    most = max_new_tokens or answer_tokens(model, tokenizer)
    template, room = template_of(run, tokenizer), room_for_prompts(model, tokenizer, most)
    for batch, unreadable in _batches(texts, batch_size):
        yield from unreadable
        prompts = []
        for row in batch:
            whole = row.conversation or Conversation([{"role": "user", "content": row.text}])
            try:
                if len(ids := prompt_ids(template, whole.prompt())) > room:
                    raise Malformed(f"it has {len(ids):,} tokens, and the model has room for {room:,}")
                prompts.append((row, ids))
            except Malformed as fault:
                yield Unreadable(row.place, str(fault))
        if prompts:
            tokens = tokenizer.pad({"input_ids": [ids for _, ids in prompts]}, padding_side="left", return_tensors="pt")
            answers = model.generate(**_on(device, tokens), max_new_tokens=most)[:, tokens["input_ids"].shape[1] :]
            for (row, _), text in zip(prompts, tokenizer.batch_decode(answers, skip_special_tokens=True), strict=True):
                yield Prediction(row, {"text": text.strip()}, continues_input=False)


def _batches(texts: Texts, size: int) -> Iterator[tuple[list[Row], list[Unreadable]]]:
    remaining = iter(texts)
    while items := list(islice(remaining, size)):
        yield [item for item in items if isinstance(item, Row)], [item for item in items if not isinstance(item, Row)]


def _on(device: str, tokens: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.to(device) for name, tensor in tokens.items()}


def _make_greedy(model: Any, tokenizer: Any) -> None:
    """Forces greedy decoding: a pretrained model's generation config may sample or penalize repetition."""
    from transformers import GenerationConfig

    model.generation_config = GenerationConfig(
        do_sample=False, eos_token_id=stop_tokens(model, tokenizer) or None, pad_token_id=tokenizer.pad_token_id
    )


def _new_text(tokenizer: Any, row: list[int], prompt_length: int) -> str:
    """Sliced from the full text, since some tokenizers drop the space before the first word that they decode."""
    whole, prompt, new = (
        tokenizer.decode(part, skip_special_tokens=True) for part in (row, row[:prompt_length], row[prompt_length:])
    )
    return whole[len(prompt) :] if whole.startswith(prompt) else new
