"""Tokenizes conversations, and marks the tokens that are trained on: the assistant's, with its end-of-turn token."""

import hashlib
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.resources import files
from importlib.util import find_spec
from itertools import accumulate, compress, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kiln.data.tables.conversation import REASONING, Conversation, Malformed, Message, shared_length
from kiln.data.tokens import Tokens, shared_tokens
from kiln.errors import InputError
from kiln.hub import folder_named, snapshot
from kiln.tasks.causal_lm.template import ANSWER, NONCHARACTERS, PLAIN, ChatTemplate, Rendering, Span, misplaced
from kiln.tasks.models.text_model import quiet

_GENERATION_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")
_MARKER = re.compile(r"<[^<>\s]+>")
_OPEN_TAG = re.compile(r"</?\w*\Z")
_WRITTEN_TAG = re.compile(r"</?(think|tools|tool_call|tool_response)>|\s*")
"""Tokens that datasets write on purpose."""
_EXCHANGES_AT_ONCE = 4
_USE_A_TEMPLATE = (
    "add --chat-template with a Jinja file, a model that has a template, or one of TRL's: "
    "qwen3_instruct_2507 (ChatML), llama3, gemma3 and others."
)
_PROBE = "A  spaced,\n\n indented 1234 café 是的🙂 "

_Marked = tuple[str, list[Span]]
"""A rendered text, and the spans of its answers."""
_Result = TypeVar("_Result")


class ChatTokenizer:
    def __init__(self, tokenizer: Any, model_name: str, stop_ids: list[int], asked: str | None) -> None:
        """`stop_ids` are those at which the model stops generating, and `asked` is --chat-template."""
        self._tokenizer, self._asked, self.stop_ids = tokenizer, asked, list(stop_ids)
        own = _default_of(tokenizer.chat_template)
        if not (source := _named_template(asked) if asked else own):
            cause = f"{model_name} has no chat template, as is usual for a base model."
            raise InputError(cause, f"use its instruct version, or {_USE_A_TEMPLATE}")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(f"the tokenizer of {model_name} gives no offsets.", "use a copy that has tokenizer.json.")
        marked = _with_markers(tokenizer, source)
        self._has_markers = marked is not None
        self._markers_from = "its generation markers" if marked == source else "TRL's version with generation markers"
        self.template, self._training = ChatTemplate(tokenizer, source), ChatTemplate(tokenizer, marked or source)
        self._appended, self._end, self.ending = "", "", ""
        self._spans = _SpanTokenizer(tokenizer)
        self.checks_rendering = True
        """As in `DataSpec`."""
        try:
            self._settle_ending(model_name)
        except Malformed as fault:
            cause = f"a question and its answer cannot be rendered: {fault}."
            raise InputError(cause, "correct the template, or choose another with --chat-template.") from None
        self._control = self._control_tokens()

    @property
    def identity(self) -> str:
        rules = f"{self.template.source}\0{self._training.source}\0{self._appended}"
        return hashlib.sha256(rules.encode()).hexdigest()[:16]

    def describe(self) -> dict[str, str]:
        found = self._markers_from if self._has_markers else "comparing each turn's rendering with its prompt's"
        source = self._asked or "the model's own"
        limits = "".join(f"; {limit}" for limit in self._training.limits())
        return {"chat template": f"{source}; answers are found by {found}{limits}", "end of turn": self.ending}

    def encode(self, conversations: list[Conversation]) -> list[list[Tokens] | Malformed]:
        """For each, its sequences, or why it has none. The tokenizer is faster on many texts at once."""
        rendered = [_or_fault(self._rendered, conversation) for conversation in conversations]
        encoded = iter(self._spans.encode([text for texts in rendered if isinstance(texts, list) for text in texts]))
        return [
            _or_fault(_trained, conversation, list(islice(encoded, len(texts)))) if isinstance(texts, list) else texts
            for conversation, texts in zip(conversations, rendered, strict=True)
        ]

    def drops_reasoning(self, conversation: Conversation) -> bool:
        """Whether an answer that is trained on has reasoning that is not rendered, as only in a stored run."""
        if self.checks_rendering:
            return False
        for messages in (conversation.messages, conversation.rejected or []):
            trained = (turn for turn in messages[conversation.prompt_length :] if turn.get("weight") != 0)
            if thoughts := [turn[key].strip() for turn in trained for key in REASONING if turn.get(key)]:
                text = self._whole(conversation, messages).text
                if not all(thought in text for thought in thoughts):
                    return True
        return False

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        prepared = self._prepared(conversation, conversation.messages, self.template)
        return self._ids(self._render(self.template, prepared, add_generation_prompt=True).text)

    def _settle_ending(self, model_name: str) -> None:
        """A base model has never seen an end-of-turn token, and with a frozen head could not learn it. It knows EOS."""
        tokenizer, eos = self._tokenizer, self._tokenizer.eos_token
        _, answer, after = self._training.render(PLAIN).rpartition(ANSWER)
        if not answer:
            raise Malformed("the chat template leaves out the answer")
        added = set(tokenizer.get_added_vocab().values())
        ends = [token for token in self._ids(after) if token in added and tokenizer.decode([token]).strip()]
        self._other_ends = [tokenizer.decode([token]) for token in ends]
        marker = next(iter(_MARKER.findall(after)[::-1]), None)
        if stops := [token for token in ends if token in self.stop_ids]:
            self._end = tokenizer.decode(stops[:1])
            self.ending = f"{self._end!r}, which is trained on"
        elif ends and not self._asked:
            self._end = tokenizer.decode(ends[-1:])
            self.stop_ids.append(ends[-1])
            self.ending = f"{self._end!r}, which is trained on and made a stop token. If {model_name} is a base model, "
            self.ending += "--chat-template ends turns with its EOS token instead, which it learns more easily"
        elif not eos:
            raise InputError(f"{model_name} has no EOS token to end an answer with.", "use another model.")
        elif marker and marker in self.template.source:
            self.template, self._training = (
                ChatTemplate(tokenizer, each.source.replace(marker, eos)) for each in (self.template, self._training)
            )
            self._end, self.ending = eos, f"the model's EOS token {eos!r}, in place of the template's {marker!r}"
        else:
            self._appended = self._end = eos
            self.ending = f"the model's EOS token {eos!r}, since the template has none"
        self._ends_last_turn = bool(self._appended) or self._end in self.template.render(PLAIN).rpartition(ANSWER)[2]

    def _control_tokens(self) -> re.Pattern[str]:
        """Finds them in JSON: the special tokens, and any other added one with which the template frames a turn."""
        framing = set(self._ids(self._training.render(PLAIN)))
        added = self._tokenizer.added_tokens_decoder.items()
        tokens = {
            self._end,
            *NONCHARACTERS,
            *(each.content for token, each in added if each.special or token in framing),
        }
        escaped = (json.dumps(each, ensure_ascii=False)[1:-1] for each in tokens if not _WRITTEN_TAG.fullmatch(each))
        return re.compile("|".join(map(re.escape, sorted(escaped))))

    def _render(self, template: ChatTemplate, prepared: Conversation, **options: Any) -> Rendering:
        return (template.render_whole if self.checks_rendering else template.render_marked)(prepared, **options)

    def _whole(self, conversation: Conversation, messages: list[Message]) -> Rendering:
        """As it is trained on."""
        template = self.template if conversation.rejected is not None and self._ends_last_turn else self._training
        shared = conversation.prompt_length
        context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages[:shared]]
        return self._render(template, self._prepared(conversation, context + messages[shared:], template))

    def _prepared(self, conversation: Conversation, messages: list[Message], template: ChatTemplate) -> Conversation:
        adapted = template.with_known_roles(Conversation(messages, conversation.tools, conversation.options))
        if not self._appended:
            return adapted
        if self.checks_rendering and any(turn.get("tool_calls") for turn in adapted.messages):
            raise Malformed("it has a tool call, and the chat template has no token to end that turn with")
        ended = [
            turn | {"content": turn["content"] + self._appended} if turn["role"] == "assistant" else turn
            for turn in adapted.messages
        ]
        return replace(adapted, messages=ended)

    def _rendered(self, conversation: Conversation) -> list[_Marked]:
        """One text; or of a preference, the prompt, the chosen and the rejected one."""
        messages, rejected = conversation.messages, conversation.rejected
        if self.checks_rendering:
            token = found[0] if (found := self._control.search(conversation.as_json)) else None
        else:
            token = self._end if any(self._end in turn["content"] for turn in (*messages, *(rejected or ()))) else None
        if token:
            raise Malformed(f"its text holds the control token {token!r}, as if a chat template were applied already")
        if rejected is not None:
            return self._pair(conversation, self._whole(conversation, messages), self._whole(conversation, rejected))
        whole = self._with_answers(conversation)
        if self.checks_rendering and misplaced(whole):
            # A template that does not think by default takes reasoning for a part of the prompt.
            whole = self._with_answers(replace(conversation, options={"enable_thinking": True} | conversation.options))
            if fault := misplaced(whole):
                raise Malformed(fault)
        return [(whole.text, whole.spans)]

    def _with_answers(self, conversation: Conversation) -> Rendering:
        """Its spans are those that are trained on."""
        whole = self._whole(conversation, conversation.messages)
        spans = whole.spans
        if not self._has_markers:
            found = self._spans_by_windows(whole) if self.checks_rendering else None
            spans = found or list(self._answer_spans(whole.conversation, whole.text))
        return whole._replace(spans=_without_context(spans, conversation.messages))

    def _pair(self, conversation: Conversation, chosen: Rendering, rejected: Rendering) -> list[_Marked]:
        length = conversation.prompt_length
        prompt = self._prepared(conversation, conversation.messages[:length], self.template)
        if self.checks_rendering:
            if chosen.text == rejected.text:
                raise Malformed("its chosen and rejected answers are the same")
            if any(turn.get("weight") == 0 for turn in conversation.messages[length:]):
                raise Malformed("a part of its chosen answer is marked as not to be trained on, which DPO cannot do")
            turns = chosen.conversation.messages
            first = next(at for at, turn in enumerate(turns) if turn["role"] == "assistant" and turn.get("weight") != 0)
            prompt = replace(chosen.conversation, messages=turns[:first])
        return [(self.template.render(prompt, add_generation_prompt=True), []), (chosen.text, []), (rejected.text, [])]

    def _spans_by_windows(self, whole: Rendering) -> list[Span] | None:
        """`_answer_spans` takes quadratic time, so it gets a few exchanges at once, with one more on each side.

        None if the conversation is short, or if a window is rendered otherwise than within the whole.
        """
        messages, spans, done = whole.conversation.messages, list[Span](), 0
        starts = [0, *[at for at, turn in enumerate(messages) if turn["role"] == "user"][1:], len(messages)]
        answers = list(accumulate((turn["role"] == "assistant" for turn in messages), initial=0))
        if (last := len(starts) - 1) <= 2 * _EXCHANGES_AT_ONCE:
            return None
        for first in range(0, last, _EXCHANGES_AT_ONCE):
            around = (first - 1, first, first + _EXCHANGES_AT_ONCE, first + _EXCHANGES_AT_ONCE + 1)
            low, start, end, high = (starts[min(max(at, 0), last)] for at in around)
            window = replace(whole.conversation, messages=messages[low:high])
            try:
                text = self._training.render(window)
                found = list(pairwise([(0, 0), *self._answer_spans(window, text)]))
            except Malformed:
                return None
            for (_, before), (begins, ends) in found[answers[start] - answers[low] : answers[end] - answers[low]]:
                if not whole.text.startswith(text[before:ends], done):
                    return None
                spans.append((done + begins - before, done := done + ends - before))
        return spans

    def _answer_spans(self, conversation: Conversation, text: str) -> Iterator[Span]:
        """For a template with no markers. One for reasoning renders the last answer differently from earlier ones."""
        done = 0
        for at, message in enumerate(conversation.messages):
            if message["role"] != "assistant" or not at:
                continue
            before, through = (replace(conversation, messages=conversation.messages[:end]) for end in (at, at + 1))
            start = _answer_start(self._training.render(before, add_generation_prompt=True), text, before, done)
            if self.checks_rendering and (tag := _OPEN_TAG.search(text, max(done, start - 20), start)):
                start = tag.start()  # the prompt ends in <think>, and the answer begins with <tool_call>
            if text.startswith(whole := self._training.render(through)):
                end = whole.rfind(self._end, start) + len(self._end) if self._end in whole[start:] else len(whole)
            else:
                ends = (
                    text.find(end, start) + len(end) for end in (self._end, *self._other_ends) if end in text[start:]
                )
                end = min(ends, default=0)
            if not done <= start < end:
                raise Malformed("its answers cannot be told from the rest, without {% generation %} in the template")
            yield start, (done := end)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


class _SpanTokenizer:
    """Tokenizes texts, and marks the tokens that overlap their spans.

    Offsets add a fifth to the tokenizer's time. Where tokens are runs of the text's bytes, their sizes say the same.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        self._added = {token: len(added.content.encode()) for token, added in tokenizer.added_tokens_decoder.items()}
        self._sizes = np.zeros(0, np.int32)
        """Of each token in bytes, or 0 until it occurs."""
        text = _PROBE + (tokenizer.eos_token or "") + _PROBE
        probes = [(text, [(at, at + 1)]) for at in range(len(text))]
        self._counts_bytes = all(
            counted and all(map(np.array_equal, counted, exact))
            for exact, counted in zip(self._by_offsets(probes), self._by_sizes(probes), strict=True)
        )

    def encode(self, texts: list[_Marked]) -> list[Tokens]:
        found = self._by_sizes(texts) if self._counts_bytes else [None] * len(texts)
        others = iter(self._by_offsets([text for text, tokens in zip(texts, found, strict=True) if not tokens]))
        return [tokens or next(others) for tokens in found]

    def _by_offsets(self, texts: list[_Marked]) -> list[Tokens]:
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
        encoded, found = self._tokenizer([text for text, _ in texts], verbose=False, **options), []
        for (_, spans), ids, encoding in zip(texts, encoded["input_ids"], encoded.encodings, strict=True):
            offsets, mask = encoding.offsets if spans else [], np.zeros(len(ids), bool)
            for start, end in spans:
                mask[bisect_right(offsets, start, key=itemgetter(1)) : bisect_left(offsets, end, key=itemgetter(0))] = (
                    True
                )
            found.append((np.array(ids, np.int32), mask))
        return found

    def _by_sizes(self, texts: list[_Marked]) -> list[Tokens | None]:
        """None for a text whose tokens do not add up to it."""
        normalizer, found = self._backend.normalizer, list[Tokens | None]()
        encodings = self._backend.encode_batch_fast([text for text, _ in texts], add_special_tokens=False)
        for (text, spans), encoding in zip(texts, encodings, strict=True):
            ids = np.array(encoding.ids, np.int32)
            bounds = np.zeros(len(ids) + 1, np.int64)
            self._sizes_of(ids).cumsum(out=bounds[1:])
            is_rewritten = normalizer is not None and not text.isascii() and normalizer.normalize_str(text) != text
            if is_rewritten or bounds[-1] != len(text.encode()):
                found.append(None)
                continue
            mask, edges = np.zeros(len(ids), bool), [at for span in spans for at in span]
            if not text.isascii():
                edges = list(accumulate(len(text[start:end].encode()) for start, end in pairwise([0, *edges])))
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                mask[bounds.searchsorted(start, "right") - 1 : bounds.searchsorted(end)] = True
            found.append((ids, mask))
        return found

    def _sizes_of(self, ids: np.ndarray) -> np.ndarray:
        if (lacking := int(ids.max(initial=0)) + 1 - len(self._sizes)) > 0:
            self._sizes = np.pad(self._sizes, (0, lacking))
        if (sizes := self._sizes.take(ids)).all():
            return sizes
        for token in ids[sizes == 0].tolist():  # a byte-level vocabulary writes each byte as one character
            self._sizes[token] = self._added.get(token) or len(self._backend.id_to_token(token))
        return self._sizes.take(ids)


def _or_fault(work: Callable[..., _Result], *arguments: Any) -> _Result | Malformed:
    try:
        return work(*arguments)
    except Malformed as fault:
        return fault


def _trained(conversation: Conversation, sequences: list[Tokens]) -> list[Tokens]:
    if conversation.rejected is None:
        ((ids, mask),) = sequences
        return [_checked(ids, mask)]
    # As in TRL's DPOTrainer: the model's own template, and all that follows the prompt.
    prompt, *both = (ids for ids, _ in sequences)
    shared = min(shared_tokens(prompt, ids) for ids in both)
    return [_checked(ids, np.arange(len(ids)) >= shared) for ids in both]


def _answer_start(prompt: str, text: str, before: Conversation, searched_from: int) -> int:
    """Where the prompt's rendering ends in `text`. Mistral's differs earlier, as it moves the system message."""
    start, asked = shared_length(prompt, text), before.messages[-1]["content"].strip()
    after = text.find(asked, max(searched_from, start - len(asked) + 1)) + len(asked)
    if asked and asked in prompt and start < prompt.rfind(asked) + len(asked) and after >= len(asked):
        return after + shared_length(prompt.rpartition(asked)[2], text[after:])
    return start


def _without_context(spans: list[Span], messages: list[Message]) -> list[Span]:
    """An answer with the weight 0 is not trained on."""
    runs = list[Span]()
    for start, end in spans:
        if start < end:
            runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
    wanted = [message.get("weight") != 0 for message in messages if message["role"] == "assistant"]
    if all(wanted):
        return runs
    if len(runs) != len(wanted):
        raise Malformed("some of its answers are not to be trained on, and the template runs them together")
    return list(compress(runs, wanted))


def _checked(ids: np.ndarray, mask: np.ndarray) -> Tokens:
    if not mask[1:].any():
        raise Malformed("the chat template leaves none of its answers")
    return ids, mask


def _with_markers(tokenizer: Any, source: str) -> str | None:
    if _GENERATION_MARKER.search(source):
        return source
    own, tokenizer.chat_template = tokenizer.chat_template, source
    try:
        from trl.chat_template_utils import get_training_chat_template

        return get_training_chat_template(tokenizer, require_prefix_preservation=False)
    except (ValueError, ImportError, TypeError):  # TRL does not know it, is missing, or is too old
        return None
    finally:
        tokenizer.chat_template = own


def _named_template(name: str) -> str | None:
    if (path := Path(name)).is_file():
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read {name}: {error}.", "save the template as UTF-8 text.") from None
    if "/" not in name and find_spec("trl") and (stored := files("trl") / f"chat_templates/{name}.jinja").is_file():
        return stored.read_text("utf-8")
    if ("/" not in name and not folder_named(name)) or name.endswith(".jinja"):
        raise InputError(f"there is no chat template {name}.", _USE_A_TEMPLATE)
    import transformers

    with quiet():
        other = transformers.AutoTokenizer.from_pretrained(snapshot(name, weights=False), trust_remote_code=False)
    if not other.chat_template:
        raise InputError(f"{name} has no chat template.", _USE_A_TEMPLATE)
    return _default_of(other.chat_template)


def _default_of(template: str | dict[str, str] | None) -> str | None:
    return template.get("default") if isinstance(template, dict) else template
