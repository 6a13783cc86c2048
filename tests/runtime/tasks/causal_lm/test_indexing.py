"""The token index is the same however it is computed: by offsets or by sizes, in one process or in several."""

import multiprocessing
import multiprocessing.queues
import os
import signal

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers, processors

from kiln.data import tokens
from kiln.data.tables import Layout, open_table
from kiln.data.tables.conversation import Conversation
from kiln.data.tokens import ChatEncoder, index_conversations
from kiln.errors import InputError
from kiln.signals import Stopped, StopSignal
from kiln.tasks.causal_lm.chat_tokenizer import ChatTokenizer
from tests.runtime.chat import CHATML, byte_tokenizer, turns, write_rows

MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
)
"""Tokens straddle the ends of its answers."""
PIECES = ["a", "ab", " ", "  ", "\n", "é", "e\u0301", "\u0958", "是", "🙂", "12", "<think>", "ﬁ"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
KINDS = {
    "bytes": {"pre_tokenizer": BYTES},
    "nfc": {"pre_tokenizer": BYTES, "normalizer": normalizers.NFC()},
    "trimmed offsets": {"pre_tokenizer": BYTES, "post_processor": processors.ByteLevel(trim_offsets=True)},
    "prefix space": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "metaspace": {"pre_tokenizer": pre_tokenizers.Metaspace(), "normalizer": normalizers.NFKC()},
}


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_and_masks_are_those_of_transformers(kind):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    for name, part in KINDS[kind].items():
        setattr(backend, name, part)
    options = {"initial_alphabet": BYTES.alphabet(), "special_tokens": ["<|im_start|>", "<|im_end|>", "<think>"]}
    words = [f"assistant {one}{other}" for one in PIECES[:8] for other in PIECES[:8]]
    backend.train_from_iterator(words, tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False, **options))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = MARKED
    chat = ChatTokenizer(tokenizer, "tiny", [tokenizer.eos_token_id], None)
    assert chat._spans._counts_bytes == (kind in ("bytes", "nfc"))

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.lists(st.tuples(TEXTS, TEXTS, TEXTS, TEXTS.map("{}a".format)), min_size=1, max_size=3))
    def check(batch):
        for texts, ((ids, mask),) in zip(batch, chat.encode([Conversation(turns(*t)) for t in batch]), strict=True):
            theirs = tokenizer.apply_chat_template(turns(*texts), return_assistant_tokens_mask=True)
            assert (ids.tolist(), mask.tolist()) == (theirs["input_ids"], theirs["assistant_masks"])

    check()


@pytest.fixture
def index_with(tmp_path, monkeypatch):
    """Indexes chats, some of which the reader or the encoder skips. `hook` is called wherever a part is encoded."""
    texts = [(f"Why {n}?", "" if n % 11 == 0 else "a<|im_end|>" if n % 7 == 0 else "是" * n) for n in range(1, 90)]
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": turns(*each * (1 + len(each[1]) % 2))} for each in texts])
    tokenizer = byte_tokenizer(CHATML)
    chat = ChatTokenizer(tokenizer, "tiny", [tokenizer.eos_token_id], None)
    monkeypatch.setattr(tokens, "_ROWS_AT_ONCE", 4)

    def index_with(cpus, hook=lambda: None):
        monkeypatch.setattr(tokens, "usable_cpus", lambda: cpus)
        encoder = ChatEncoder("tiny", lambda batch: hook() or chat.encode(batch), chat.drops_reasoning)
        return index_conversations(open_table(data, Layout(chat="sft")), encoder, tmp_path / f"cache-{cpus}")

    return index_with


def test_workers_give_the_index_of_one_process(index_with, tmp_path):
    alone, shared = index_with(1), index_with(3, lambda: (tmp_path / f"{os.getpid()}.pid").touch())
    assert len({int(path.stem) for path in tmp_path.glob("*.pid")} - {os.getpid()}) == 3
    assert shared.tokens.read_bytes() == alone.tokens.read_bytes()
    assert shared.samples.unreadable == alone.samples.unreadable
    assert (len(shared.samples), shared.samples.skipped) == (70, 19)
    np.testing.assert_array_equal(shared.samples.keys, alone.samples.keys)
    for name in ("offsets", "lengths", "prompt_lengths", "trained"):
        np.testing.assert_array_equal(getattr(shared, name), getattr(alone, name))


def test_a_workers_refusal_is_the_commands(index_with):
    def refuse():
        raise InputError("the token is unknown.", "resize the model.")

    with pytest.raises(InputError, match=r"^error: the token is unknown"):
        index_with(2, refuse)


def test_a_signal_leaves_no_worker_and_no_index(index_with, tmp_path):
    before, parent, once = set(multiprocessing.active_children()), os.getpid(), multiprocessing.Semaphore(1)

    def signal_both():
        os.kill(os.getpid(), signal.SIGTERM)
        if once.acquire(block=False):
            os.kill(parent, signal.SIGTERM)

    with pytest.raises(Stopped), StopSignal().listening():
        index_with(2, signal_both)
    for worker in set(multiprocessing.active_children()) - before:
        worker.join(10)
        assert worker.exitcode is not None
    assert not [path for path in (tmp_path / "cache-2").iterdir() if path.is_dir()]


def test_a_signal_inside_a_queues_lock_waits_until_the_lock_is_free(index_with, monkeypatch):
    put, finished, parent = multiprocessing.queues.Queue.put, [], os.getpid()

    def interrupted(queue, *arguments, **options):
        if os.getpid() == parent and not finished:
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)  # as when another thread has received it
            finished.append(True)
        put(queue, *arguments, **options)

    monkeypatch.setattr(multiprocessing.queues.Queue, "put", interrupted)
    with pytest.raises(Stopped), StopSignal().listening():
        index_with(2)
    assert finished
