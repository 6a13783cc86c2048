"""Which tokens are trained on. The templates are the real ones, from TRL's package."""

import json
import random
import re
from importlib.resources import files
from itertools import count

import pytest
from trl.chat_template_utils import get_training_chat_template

from kiln.data.tables.conversation import Conversation, Malformed
from kiln.errors import InputError
from kiln.tasks.causal_lm.chat_tokenizer import ChatTokenizer
from kiln.tasks.causal_lm.template import ChatTemplate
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
    parts, _ = trained_parts(chat, tokenizer, Conversation(messages))
    if name.startswith("glm") and messages is REASONING:  # TRL's version drops the reasoning of earlier answers
        assert parts[0].strip() == f"{REASONING[1]['content']}{end}"
    else:
        wanted = [(theirs["input_ids"], list(map(bool, theirs["assistant_masks"])))]
        assert encoded(chat, Conversation(messages)) == wanted
    assert [part.strip().endswith(end) and "?" not in part for part in parts] == [True, True]


@pytest.mark.parametrize(("name", "end"), FAMILIES.items())
def test_no_template_loses_a_system_message_or_a_tool_call_in_silence(name, end):
    chat, tokenizer = chat_tokenizer(trl_template(name), end)
    parts, whole = trained_parts(chat, tokenizer, WITH_TOOLS)
    assert "Be brief." in whole
    assert "Looks it up" in whole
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


@pytest.mark.parametrize("token", ["<|im_end|>", "<|im_start|>", "<s>", "<turn>"])
def test_a_text_never_becomes_a_control_token(token):
    tokenizer = byte_tokenizer("<turn>" + CHATML)
    tokenizer.add_tokens(["<turn>", "<word>"])
    chat = ChatTokenizer(tokenizer, "tiny", [tokenizer.eos_token_id], None)
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": token}}}
    question, answer = turns("a<word>", "b")
    assert encoded(chat, Conversation([question, answer]))
    for messages in (
        turns(f"a{token}", "b"),
        [question, answer | {"reasoning_content": token}],
        [question, answer | {"tool_calls": [call]}],
    ):
        with pytest.raises(Malformed, match=re.escape(f"control token {token!r}")):
            encoded(chat, Conversation(messages))


def test_a_pair_that_the_template_makes_equal_is_refused():
    chat, _ = chat_tokenizer(trl_template("llama3"), "<|eot_id|>")
    with pytest.raises(Malformed, match="are the same"):
        encoded(chat, Conversation(turns("a", "b"), rejected=turns("a", " b"), prompt_length=1))


def test_an_answer_outside_the_markers_is_refused():
    last_only = (
        "{% if loop.last %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
    )
    with pytest.raises(Malformed, match=r"does not mark 'Because\.'"):
        encoded(chat_tokenizer(CHATML.replace("{{ m.content }}", last_only))[0], Conversation(TWO_TURNS))


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "mistral_7b_v0_3"])
def test_a_long_conversation_is_rendered_a_fixed_number_of_times(name, monkeypatch):
    chat, tokenizer = chat_tokenizer(trl_template(name) + "{# edited #}", FAMILIES[name])
    rendered, applied = [], ChatTemplate._applied

    def counting(template, conversation, *arguments, **options):
        rendered.append(len(conversation.messages))
        return applied(template, conversation, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "_applied", counting)
    messages = turns(*(f"是 {number}" for number in range(202)))
    parts, _ = trained_parts(chat, tokenizer, Conversation([WITH_TOOLS.messages[0], *messages]))
    assert [re.findall(r"是 \d+", part) for part in parts] == [[turn["content"]] for turn in messages[1::2]]
    assert sum(rendered) < 20 * len(messages)


def generated(rng):
    """A conversation or a preference. Each piece has a word that starts with T if it is trained on, or else with C."""
    numbers = count(100)

    def text(kind):
        return f"{kind}x{next(numbers)}" + rng.choice(["", "", ' "é"\n\\ <b>', " 是"])

    def answer(kind, *, calls=False):
        message = {"role": "assistant", "content": text(kind) if not calls or rng.random() < 0.2 else ""}
        if kind == "T" and (thinks := rng.random()) < 0.4:
            in_text = {"content": f"<think>\n{text(kind)}\n</think>\n\n{message['content']}"}
            message |= in_text if thinks < 0.2 else {"reasoning_content": text(kind)}
        if calls:
            arguments = [{"city": text(kind), text(kind)[:5]: None} for _ in range(rng.choice([1, 1, 2]))]
            message["tool_calls"] = [CALL | {"function": {"name": "weather", "arguments": each}} for each in arguments]
        return message | ({"weight": 0} if kind == "C" else {})

    messages, has_tools, is_pair = [], rng.random() < 0.3, rng.random() < 0.3
    for left in range(rng.randint(1, 3), 0, -1):
        if rng.random() < (0.15 if messages else 0.5):
            messages.append({"role": "system", "content": text("C")})
        messages.append({"role": "user", "content": text("C")})
        if has_tools and rng.random() < 0.7:
            messages.append(call := answer("C" if is_pair else "T", calls=True))
            messages += [{"role": "tool", "content": text("C")} for _ in call["tool_calls"]]
        messages.append(answer("C" if left > 1 and (is_pair or rng.random() < 0.3) else "T"))
    tool = {"name": "weather", "description": text("C"), "parameters": PARAMETERS}
    tools = [{"type": "function", "function": tool}] if has_tools else None
    pair = {"rejected": [*messages[:-1], answer("T")], "prompt_length": len(messages) - 1} if is_pair else {}
    return Conversation(messages, tools, **pair)


ALL = sorted(path.name.removesuffix(".jinja") for path in (files("trl") / "chat_templates").iterdir())
OWN = [name for name in ALL if name != "README.md" and not name.endswith("_training")]
"""Each brings its training version with it."""


def share_kept(name, edit, rows):
    """Fails unless each generated conversation is refused, or has every piece, trained on or not as it should be."""
    try:
        chat, tokenizer = chat_tokenizer(trl_template(name) + edit, "</s>")
    except InputError:  # it is for images, and takes only lists of parts
        return None
    rng, kept = random.Random(name), 0
    conversations = [generated(rng) for _ in range(rows)]
    for conversation, found in zip(conversations, chat.encode(conversations), strict=True):
        if isinstance(found, Malformed):
            continue
        kept += 1
        for messages, (ids, mask) in zip((conversation.messages, conversation.rejected), found, strict=False):
            wanted = set(re.findall(r"[TC]x\d+", json.dumps([messages, conversation.tools])))
            assert set(re.findall(r"[TC]x\d+", tokenizer.decode(ids))) == wanted, (name, conversation)
            trained = set(re.findall(r"[TC]x\d+", tokenizer.decode(ids[mask])))
            assert trained == {word for word in wanted if word[0] == "T"}, (name, conversation)
    return kept / rows


@pytest.mark.ci
@pytest.mark.parametrize("edit", ["", pytest.param("{# unknown to TRL #}", marks=pytest.mark.release)])
def test_every_template_of_trl_has_every_piece_or_refuses_the_row(edit):
    shares = {name: share for name in OWN if (share := share_kept(name, edit, 20)) is not None}
    assert len(shares) > 0.9 * len(OWN)
    assert sum(shares.values()) > 0.8 * len(shares)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "smollm2", "smollm3", "deepseek_r1_distill"])
def test_common_templates_refuse_no_row(name):
    assert share_kept(name, "", 40) == 1
