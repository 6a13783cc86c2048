"""What `train` and `kiln data` say about tokenized conversations."""

from itertools import groupby
from typing import Any

import numpy as np

from kiln.data.loading.sampler import BatchIndexes
from kiln.data.text.conversations import ChatIndex
from kiln.data.text.packing import IGNORED
from kiln.data.text.sequences import SequenceSource

OPEN, CLOSE = "⟦", "⟧"


def length_facts(indexes: list[ChatIndex], max_length: int) -> dict[str, Any]:
    lengths = np.concatenate([index.lengths.max(1) for index in indexes])
    unanswered = np.concatenate([index.prompt_lengths >= max_length for index in indexes])
    return {
        "max_length": max_length,
        "median": int(np.median(lengths)),
        "p99": int(np.quantile(lengths, 0.99)),
        "longest": int(lengths.max()),
        "tokens": sum(int(index.offsets[-1]) for index in indexes),
        "trained_tokens": sum(int(index.trained.sum(dtype=np.int64)) for index in indexes),
        "truncated": int(((lengths > max_length) & ~unanswered).sum()),
        "without_answer": int(unanswered.sum()),
    }


def length_rows(facts: dict[str, Any]) -> dict[str, str]:
    share = facts["trained_tokens"] / facts["tokens"]
    lost = f"{facts['truncated']:,} samples are truncated, and {facts['without_answer']:,} are left out with no answer"
    lost = lost if facts["longest"] > facts["max_length"] else "every sample fits"
    return {
        "tokens": f"{facts['tokens']:,}, of which {share:.0%} are trained on",
        "length": f"median {facts['median']:,}, 99th percentile {facts['p99']:,}, longest {facts['longest']:,}",
        "max length": f"{facts['max_length']:,}: {lost}",
    }


def marked_sample(source: SequenceSource, tokenizer: Any, index: int, *, shortened_to: int | None = None) -> str:
    """Its text, with the trained tokens in brackets. `shortened_to` bounds the characters of each part."""
    fields = source.load_batch(BatchIndexes.of([index])).tensors
    sequence = (fields["position_ids"][0] == 0).cumsum(0).tolist()
    tokens = zip(fields["input_ids"][0].tolist(), (fields["labels"][0] != IGNORED).tolist(), sequence, strict=True)
    parts, headings = [], {1: "chosen:\n", 2: "\n\nrejected:\n"} if source.packing.pairs else {}
    for (is_trained, number), run in groupby(tokens, lambda token: token[1:]):
        parts.append(headings.pop(number, ""))
        text = tokenizer.decode([token for token, *_ in run])
        if shortened_to and len(text) > shortened_to:
            text = f"{text[: shortened_to // 2]} … {text[-shortened_to // 2 :]}"
        parts.append(f"{OPEN}{text}{CLOSE}" if is_trained else text)
    return "".join(parts)
