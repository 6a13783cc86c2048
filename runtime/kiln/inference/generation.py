"""What `kiln predict` and `kiln chat` share for a language model."""

from typing import Any

import torch

from kiln.data.tables.chat.conversation import Conversation
from kiln.errors import InputError
from kiln.inference.loading import load_text_model
from kiln.inference.trained_run import TrainedRun
from kiln.tasks.causal_lm.template import ChatTemplate
from kiln.tasks.models.length_limit import length_limit


def load_on(run: TrainedRun, device: str) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    # A large model may fit in GPU memory only in the dtype that it was saved in.
    model, tokenizer = load_text_model(run, dtype=torch.float32 if device == "cpu" else "auto", device=device)
    return model.to(device), tokenizer


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    published = model.generation_config.eos_token_id
    return sorted({tokenizer.eos_token_id, *(published if isinstance(published, list) else [published])} - {None})


def room_for_prompts(model: Any, tokenizer: Any, max_new_tokens: int) -> int:
    positions = length_limit(model.config, tokenizer) or 2**31
    if max_new_tokens >= positions:
        cause = f"--max-new-tokens {max_new_tokens} leaves no room for a prompt: the model takes {positions} tokens."
        raise InputError(cause, f"use a smaller value, such as --max-new-tokens {positions // 2}.")
    return positions - max_new_tokens


def answer_tokens(model: Any, tokenizer: Any, at_least: int = 0) -> int:
    """The default of --max-new-tokens for a chat model."""
    return min(max(512, at_least), (length_limit(model.config, tokenizer) or 2**31) // 2)


def prompt_ids(template: ChatTemplate, conversation: Conversation) -> list[int]:
    text = template.render(template.adapted(conversation), add_generation_prompt=True)
    return template.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def template_of(run: TrainedRun, tokenizer: Any) -> ChatTemplate:
    if not tokenizer.chat_template:
        raise InputError(f"{run.name} has no chat template.", "use a chat model, or kiln predict.")
    return ChatTemplate(tokenizer, tokenizer.get_chat_template())
