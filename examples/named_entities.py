"""Token classification: `DATA=wnut17 train --task examples/named_entities.py`.

DATA has train.conll and dev.conll: a token and its BIO tag on each line, and an empty line after each sentence.
"""

import os
import re
from pathlib import Path

from transformers import AutoModelForTokenClassification, AutoTokenizer, DataCollatorForTokenClassification

import kiln

DATA, MODEL = Path(os.environ["DATA"]), os.environ.get("MODEL", "distilbert/distilbert-base-uncased")


class NamedEntities(kiln.Task):
    defaults = kiln.Defaults(epochs=3, batch_size=16, lr=1e-4, max_grad_norm=1.0)
    goal = ("max", "f1")

    def __init__(self):
        texts = [(DATA / name).read_text(encoding="utf-8-sig").strip() for name in ("train.conll", "dev.conll")]
        splits = [
            [[line.split() for line in part.splitlines()] for part in re.split(r"\n\s*\n", text)] for text in texts
        ]
        self.tags = sorted({line[-1] for split in splits for sentence in split for line in sentence})
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, add_prefix_space=True)
        self.train_set, self.val_set = ([self.encode(sentence) for sentence in split] for split in splits)
        self.collate = DataCollatorForTokenClassification(self.tokenizer)

    def encode(self, sentence):
        tokens = self.tokenizer([line[0] for line in sentence], is_split_into_words=True, truncation=True)
        words = tokens.word_ids()  # a word's first token has its tag
        starts = [word if word != before else None for word, before in zip(words, [None, *words], strict=False)]
        labels = [-100 if word is None else self.tags.index(sentence[word][-1]) for word in starts]
        return {"input_ids": tokens["input_ids"], "labels": labels}

    def build_model(self):
        return AutoModelForTokenClassification.from_pretrained(
            MODEL, id2label=dict(enumerate(self.tags)), ignore_mismatched_sizes=True
        )

    def forward(self, model, batch):
        return model(**batch)

    def loss(self, outputs, batch):
        return outputs.loss

    def loss_weights(self, batch):
        return (batch["labels"] != -100).sum(1)

    def metric_inputs(self, outputs, batch):
        rows = zip(outputs.logits.argmax(2), batch["labels"], batch["labels"] != -100, strict=True)
        return tuple(zip(*((guess[kept], labels[kept]) for guess, labels, kept in rows), strict=True))

    def build_metrics(self):
        return {"f1": self.entity_f1}

    def entity_f1(self, predicted, actual):
        found, wanted = self.entities(predicted), self.entities(actual)
        return 2 * len(found & wanted) / max(1, len(found) + len(wanted))

    def entities(self, sentences):
        spans = []  # each is a sentence, a kind, a start and an end
        for number, tags in enumerate(sentences):
            for at, (mark, _, kind) in enumerate(self.tags[tag].partition("-") for tag in tags):
                if mark == "I" and spans and spans[-1][:2] == (number, kind) and spans[-1][3] == at - 1:
                    spans[-1] = (*spans[-1][:3], at)
                elif mark != "O":
                    spans.append((number, kind, at, at))
        return set(spans)

    def save_model(self, model, folder):
        super().save_model(model, folder)
        self.tokenizer.save_pretrained(folder)
