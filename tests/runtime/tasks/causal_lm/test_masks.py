"""Which tokens are trained on. The templates are the real ones, from TRL's package."""

import re

import pytest
from trl.chat_template_utils import get_training_chat_template

from kiln.data.tables.chat.conversation import Conversation, Malformed
from kiln.errors import InputError
from kiln.tasks.causal_lm.chat_tokenizer import ChatTokenizer
from tests.runtime.chat import CHATML, byte_tokenizer, trl_template, turns

FAMILIES = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_5_think", "smollm2"), "<|im_end|>"),
    **dict.fromkeys(("llama3", "llama3_1"), "<|eot_id|>"),
    **dict.fromkeys(("gemma", "gemma3"), "<end_of_turn>"),
    **dict.fromkeys(("mistral_7b_v0_3", "mistral_nemo", "mistral_v3"), "</s>"),
    **dict.fromkeys(("glm4moe", "glm4_7"), "<|user|>"),
    **dict.fromkeys(("deepseekv3", "deepseek_r1_distill"), "<｜end▁of▁sentence｜>"),
}
TWO_TURNS = turns("Why?", "Because.", "Sure?", "是的。")
REASONING = turns("Why?", "<think>\nHm.\n</think>\n\nBecause.", "Sure?", "<think>\nWell.\n</think>\n\nYes.")
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
WITH_TOOLS = Conversation(
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "minus five"},
        {"role": "assistant", "content": "Quite."},
    ],
    [{"type": "function", "function": {"name": "weather", "description": "Looks it up", "parameters": PARAMETERS}}],
)


def chat_tokenizer(template, eos="<|im_end|>", asked=None):
    tokenizer = byte_tokenizer(template, eos)
    return ChatTokenizer(tokenizer, "tiny", [tokenizer.eos_token_id], asked), tokenizer


def encoded(chat, conversation):
    (found,) = chat.encode([conversation])
    if isinstance(found, Malformed):
        raise found
    return [(ids.tolist(), mask.tolist()) for ids, mask in found]


def trained_parts(chat, tokenizer, conversation):
    ((ids, mask),) = encoded(chat, conversation)
    runs = re.finditer("1+", "".join(str(int(each)) for each in mask))
    return [tokenizer.decode(ids[run.start() : run.end()]) for run in runs], tokenizer.decode(ids)


@pytest.mark.parametrize("messages", [TWO_TURNS, REASONING], ids=["plain", "reasoning"])
@pytest.mark.parametrize(("name", "end"), FAMILIES.items())
def test_the_masks_are_those_of_trl_and_end_every_turn(name, end, messages):
    chat, tokenizer = chat_tokenizer(trl_template(name), end)
    theirs = tokenizer.apply_chat_template(
        messages, chat_template=get_training_chat_template(tokenizer), return_assistant_tokens_mask=True
    )
    assert encoded(chat, Conversation(messages)) == [(theirs["input_ids"], list(map(bool, theirs["assistant_masks"])))]
    parts, _ = trained_parts(chat, tokenizer, Conversation(messages))
    assert [part.strip().endswith(end) and "?" not in part for part in parts] == [True, True]


@pytest.mark.parametrize(("name", "end"), FAMILIES.items())
def test_no_template_loses_a_system_message_or_a_tool_call_in_silence(name, end):
    chat, tokenizer = chat_tokenizer(trl_template(name), end)
    parts, whole = trained_parts(chat, tokenizer, WITH_TOOLS)
    assert ("Be brief." in whole) != ("drops a system message" in chat.describe()["chat template"])
    assert "Oslo" in parts[0]
    assert "Quite." in parts[-1]
    assert all(text in whole and text not in "".join(parts) for text in ("Cold?", "minus five"))


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "mistral_7b_v0_3", "deepseekv3", "mistral_nemo"]
)
def test_a_template_that_trl_does_not_know_is_masked_by_comparing_prefixes(name):
    chat, tokenizer = chat_tokenizer(trl_template(name) + "{# edited #}", end := FAMILIES[name])
    assert "comparing" in chat.describe()["chat template"]
    first, last = trained_parts(chat, tokenizer, Conversation([WITH_TOOLS.messages[0], *TWO_TURNS]))[0]
    assert first.strip() == f"Because.{end}"
    assert last.removeprefix("<think>\n\n</think>").strip() == f"是的。{end}"


def test_an_answer_with_the_weight_zero_is_context():
    messages = [TWO_TURNS[0], TWO_TURNS[1] | {"weight": 0}, *TWO_TURNS[2:]]
    assert trained_parts(*chat_tokenizer(CHATML), Conversation(messages))[0] == ["是的。<|im_end|>"]


def test_a_base_model_ends_its_turns_with_its_own_eos_token(tmp_path):
    chat, tokenizer = chat_tokenizer(None, "<eos>", asked="qwen2_5")
    assert [part.strip() for part in trained_parts(chat, tokenizer, Conversation(TWO_TURNS))[0]] == [
        "Because.<eos>",
        "是的。<eos>",
    ]
    assert "<|im_end|>" not in chat.template.source
    plain = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    (tmp_path / "t.jinja").write_text(plain, "utf-8-sig")
    chat, tokenizer = chat_tokenizer(None, "<eos>", asked=str(tmp_path / "t.jinja"))
    assert trained_parts(chat, tokenizer, Conversation(TWO_TURNS))[0] == ["Because.<eos>", "是的。<eos>"]


def test_the_templates_end_of_turn_token_becomes_a_stop_token():
    chat, tokenizer = chat_tokenizer(CHATML, "<eos>")
    assert tokenizer.convert_ids_to_tokens(chat.stop_ids) == ["<eos>", "<|im_end|>"]


@pytest.mark.parametrize(("asked", "message"), [(None, "has no chat template"), ("qwen9", "no chat template qwen9")])
def test_a_missing_template_names_the_flag(asked, message):
    with pytest.raises(InputError, match=f"(?s){message}.*--chat-template"):
        chat_tokenizer(None, asked=asked)


def test_a_conversation_that_the_template_refuses_gives_its_reason():
    chat, _ = chat_tokenizer(trl_template("gemma3"), "<end_of_turn>")
    with pytest.raises(Malformed, match="must alternate"):
        encoded(chat, Conversation([TWO_TURNS[0], *TWO_TURNS]))


def test_a_text_that_has_been_through_the_template_is_refused():
    with pytest.raises(Malformed, match="applied already"):
        encoded(chat_tokenizer(CHATML)[0], Conversation(turns("a", "b<|im_end|>")))
