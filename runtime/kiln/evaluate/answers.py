"""`kiln eval --generate`: generates the last answer of each conversation, and compares it with the data's own."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kiln.data.loading.source import Unreadable
from kiln.data.tables import Row
from kiln.data.tables.chat.conversation import Conversation, shared_length
from kiln.inference.generation import answer_tokens
from kiln.inference.predict.results import Prediction
from kiln.inference.predict.text import Batching, answers_of, make_greedy
from kiln.tasks.causal_lm.attention import ordinary_attention
from kiln.tasks.causal_lm.model import CausalModel
from kiln.tasks.causal_lm.template import ChatTemplate
from kiln.tasks.text.text_model import quiet
from kiln.utils.phases import phase

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"(?V1)[[{_UNSPACED}]&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+"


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
