"""A conversation with a run's model, whose answers are streamed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from kiln.console import printable
from kiln.data.tables.conversation import Conversation, Malformed, Message
from kiln.errors import InputError, print_stderr
from kiln.inference.loading import answer_tokens, load_on, prompt_ids, room_for_prompts, stop_tokens, template_of
from kiln.inference.trained_run import TrainedRun


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The flags of the same names."""

    system: str | None
    temperature: float | None
    max_new_tokens: int | None


class _Streamer(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


class Chat:
    def __init__(self, run: TrainedRun, device: str, options: ChatOptions) -> None:
        self._model, self._tokenizer = model, tokenizer = load_on(run, device)
        self._template, self._stops = template_of(run, tokenizer), stop_tokens(model, tokenizer)
        self._most = options.max_new_tokens or answer_tokens(model, tokenizer)
        self._room = room_for_prompts(model, tokenizer, self._most)
        self._system = [{"role": "system", "content": options.system}] if options.system else []
        self._turns: list[Message] = []
        self._sampling: dict[str, Any] = {}
        if options.temperature is not None:
            self._sampling = {"do_sample": bool(options.temperature), "temperature": options.temperature or 1.0}

    def run(self, lines: Iterable[str]) -> None:
        for line in map(str.strip, lines):
            if line in ("/exit", "/quit"):
                return
            if line == "/clear":
                self._turns.clear()
            elif line:
                self._answer(line)

    def _answer(self, question: str) -> None:
        turns = [*self._turns, {"role": "user", "content": question}]
        while len(ids := self._prompt(turns)) > self._room and turns[1:]:
            turns = turns[2:]
        if len(ids) > self._room:
            print_stderr(f"warning: that has {len(ids):,} tokens, and the model has room for {self._room:,}.")
            return
        if len(turns) <= len(self._turns):
            print_stderr("info: the conversation is too long for the model, so its first turns are dropped.")
        prompt = torch.tensor([ids], device=self._model.device)
        new = self._model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            streamer=_Streamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True),
            max_new_tokens=self._most,
            eos_token_id=self._stops,
            pad_token_id=self._tokenizer.pad_token_id,
            **self._sampling,
        )[0, len(ids) :].tolist()
        if new[-1] not in self._stops:
            print_stderr(f"info: the answer is cut off at --max-new-tokens {self._most}.")
        self._turns = [*turns, {"role": "assistant", "content": self._tokenizer.decode(new, skip_special_tokens=True)}]

    def _prompt(self, turns: list[Message]) -> list[int]:
        try:
            return prompt_ids(self._template, Conversation([*self._system, *turns]))
        except Malformed as fault:
            raise InputError(f"the conversation cannot go on: {fault}.", "try it without --system.") from None
