"""Speech recognition with Whisper: `DATA=calls SPOKEN=english train --task examples/whisper.py`.

DATA has train.jsonl and dev.jsonl, with an "audio" (a WAV file of up to 30 seconds) and its "text" on each line.
"""

import json
import os
from pathlib import Path

import numpy as np
from scipy.io import wavfile
from scipy.signal import resample_poly
from torchmetrics.text import WordErrorRate
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import kiln

DATA, MODEL = Path(os.environ["DATA"]), os.environ.get("MODEL", "openai/whisper-tiny")
SPOKEN, RATE = os.environ.get("SPOKEN", "english"), 16_000


class Clips:
    def __init__(self, path, extractor):
        self.rows, self.extractor = [json.loads(line) for line in path.read_bytes().splitlines()], extractor

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        rate, wave = wavfile.read(path := DATA / self.rows[index]["audio"])
        if wave.dtype.kind != "f":
            wave = wave / 2 ** (8 * wave.itemsize - 1) - (wave.dtype == np.uint8)
        wave = resample_poly(wave.reshape(len(wave), -1).mean(1), RATE, rate)
        if len(wave) > self.extractor.n_samples:  # it would be cut, and its text would not
            raise ValueError(f"{path} is longer than {self.extractor.chunk_length} seconds: split it.")
        return self.extractor(wave, sampling_rate=RATE)["input_features"][0], self.rows[index]["text"]


class Whisper(kiln.Task):
    defaults = kiln.Defaults(epochs=3, batch_size=16, lr=3e-5, max_grad_norm=1.0)
    goal = ("min", "wer")

    def __init__(self):
        self.processor = WhisperProcessor.from_pretrained(MODEL)
        self.tokenizer, extractor = self.processor.tokenizer, self.processor.feature_extractor
        self.tokenizer.set_prefix_tokens(language=SPOKEN, task="transcribe", predict_timestamps=False)
        self.train_set, self.val_set = (Clips(DATA / name, extractor) for name in ("train.jsonl", "dev.jsonl"))

    def identity(self):
        return {"base model": MODEL, "language": SPOKEN}

    def collate(self, samples):
        features, texts = zip(*samples, strict=True)
        # Whisper was trained with a space before the first word.
        tokens = self.tokenizer([f" {text.strip()}" for text in texts], padding=True, return_tensors="pt")
        labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)  # the end token also pads
        labels[:, : len(self.tokenizer.prefix_tokens)] = -100  # the language and the task are given, not predicted
        inputs = {"input_features": np.stack(features), "decoder_input_ids": tokens["input_ids"][:, :-1]}
        return {"inputs": inputs | {"labels": labels[:, 1:].contiguous()}, "texts": texts}

    def build_model(self):
        model = WhisperForConditionalGeneration.from_pretrained(MODEL).float()
        model.generation_config.update(language=SPOKEN, task="transcribe", forced_decoder_ids=None)
        return model

    def forward(self, model, batch):
        return model(**batch["inputs"], use_cache=False)

    def loss(self, outputs, batch):
        return outputs.loss

    def loss_weights(self, batch):
        return (batch["inputs"]["labels"] != -100).sum(1)

    def eval_step(self, model, batch):
        return self.forward(model, batch).loss, model.generate(batch["inputs"]["input_features"])

    def metric_inputs(self, generated, batch):
        return self.tokenizer.batch_decode(generated, skip_special_tokens=True), batch["texts"]

    def build_metrics(self):
        return {"wer": WordErrorRate()}

    def save_model(self, model, folder):
        model.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def load_model(self, folder):
        return WhisperForConditionalGeneration.from_pretrained(folder)
