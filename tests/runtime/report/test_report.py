"""Pages are opened in headless Chromium, and judged by the document that it builds."""

import json
import random
import re
import subprocess
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
import safetensors.torch

from kiln.report.charts import BOTTOM, LEFT, MOST_POINTS, RIGHT, TOP, condensed, confusion_of, draw
from kiln.report.page import report_on
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.faults.runs import Run
from tests.runtime.commands import kiln, kiln_json
from tests.runtime.toy import Points, Toy, whole
from tests.runtime.training import CPU, read_json
from tests.support.web import dead_address

MARKUP = '<img src=x onerror="document.title=1">&amp;{{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        with dead_address() as nowhere:
            quiet = [f"--proxy-server={nowhere}", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"]
            options = ["--headless", "--no-sandbox", f"--user-data-dir={path.parent.parent / '.chromium'}", *quiet]
            opened = subprocess.run(
                ["chromium", *options, "--dump-dom", path.as_uri()], capture_output=True, timeout=200
            )
        self.feed(opened.stdout.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.ci
def test_a_page_needs_no_network_and_shows_every_label_as_text(image_folder, tmp_path):
    (image_folder / "red").rename(image_folder / MARKUP)
    (image_folder / "blue").rename(image_folder / "蓝色的猫")
    out = tmp_path / "<b>run"
    settings = Settings(
        data=image_folder, val=image_folder, model="small-cnn", epochs=1, lr=1e-9, out=out, price="¥4.8"
    )
    summary = fit(*open_task(settings), CPU)
    assert summary["cost"]["amount"] > 0 and summary["cost"]["text"] in kiln("report", out, cwd=tmp_path).stdout
    page = Page(out / "report.html")
    for words in (MARKUP, "蓝色的猫", "<b>run", "Training loss", "Memory, GB", "precision", "RTX 3090", "cost: ¥"):
        assert words in page.text
    sources = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert len(sources) == min(24, round(36 * (1 - summary["val_accuracy"]))) > 0
    assert all(source.startswith("data:image/jpeg") for source in sources)
    assert not {"script", "link"} & {tag for tag, _ in page.tags}


def test_the_mistakes_are_those_of_the_saved_model(tmp_path):
    task = Toy()
    task.val_set = Points(200)
    task.val_set.labels[::5] ^= 1
    summary = fit(task, Settings(out=tmp_path, epochs=6, micro_batch_size=3), CPU)
    model, val = task.build_model().eval(), whole(task.val_set).tensors
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    confidence, predicted = model(val["x"]).softmax(1).max(1)
    mistakes = read_json(tmp_path / "mistakes.json")
    pairs = Counter(zip(val["y"].tolist(), predicted.tolist(), strict=True))
    assert {(true, guess): count for true, guess, count in mistakes["confusion"]} == pairs
    worst = (confidence * (predicted != val["y"])).argsort(descending=True)[:24]
    assert {each["index"] for each in mistakes["worst"]} == set(worst.tolist())
    assert mistakes["step"] == summary["kept_step"]


@pytest.mark.release
def test_a_killed_run_of_two_ranks_stands_beside_another(tmp_path):
    run = Run(tmp_path, "ranks", "--epochs", 3, "--checkpoint-every", 4)
    with run.started(FAULT_STEP_SECONDS="0.2") as process:
        process.wait_for_steps(6)
    assert 'class="state killed"' in report_on([run.path], None)[0]
    run.finish("--nproc-per-node", 2)
    assert sum(cell[2] for cell in read_json(run.path / "mistakes.json")["confusion"]) == 17
    fit(Toy(), Settings(out=tmp_path / "toy", lr=0.123), CPU)
    told = kiln_json("report", "ranks", "toy", "--out", "pages/both.html", "--price", "$3600", cwd=tmp_path)
    assert told["runs"][0]["cost"]["amount"] > 1
    page = Page(tmp_path / "pages/both.html")
    assert all(
        words in page.text for words in ("2 runs", "0.123", "the run was killed", "resumed after step", "total cost")
    )
    assert ("path", "mark") in [(tag, attributes.get("class")) for tag, attributes in page.tags]


def test_a_long_torn_history_gives_a_small_page(tmp_path):
    fit(Toy(), Settings(out=tmp_path), CPU)
    step = {"event": "step", "epoch": 1, "lr": 0.1, "samples": 8, "data_wait_seconds": 0}
    with (tmp_path / "events.jsonl").open("a") as file:
        for n in range(7, 50_000):
            print(json.dumps(step | {"step": n, "time": n, "loss": None if n % 9 else 1 / n}), file=file)
        file.write('\0\0\0\n{"event": "st')
    page = report_on([tmp_path], None)[0]
    assert len(page) < 100_000 and not re.search(r"\b(nan|inf)\b", page)


@pytest.mark.parametrize("seed", range(40))
def test_any_curve_keeps_its_spikes_and_stays_in_its_box(seed):
    rng = np.random.default_rng(seed)
    count, scale = rng.choice([1, 2, 50, 5000]), 10.0 ** rng.integers(-12, 14)
    values = scale * [np.zeros(count), np.ones(count), rng.normal(size=count), rng.lognormal(0, 4, count)][seed % 4]
    series = condensed("", np.arange(1, count + 1), values)
    assert len(series.x) <= MOST_POINTS and (series.low.min(), series.high.max()) == (values.min(), values.max())
    chart = draw("", [series], from_zero=seed % 3 == 0)
    x, y = np.array([pair.split(",") for pair in f"{chart.lines[0].points} {chart.lines[0].band}".split()], float).T
    assert LEFT <= x.min() <= x.max() <= RIGHT and TOP <= y.min() <= y.max() <= BOTTOM
    assert 2 <= len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) <= 8


def test_of_many_classes_the_most_confused_are_shown_and_no_sample_is_lost():
    rng = random.Random(0)
    pairs = Counter((true, true if rng.random() < 0.8 else rng.randrange(300)) for true in range(300) for _ in range(9))
    pairs[7, 250] += 50
    cells = [[*pair, count] for pair, count in pairs.items()]
    matrix = confusion_of({"step": 1, "classes": [], "confusion": cells, "worst": []})
    assert len(matrix.rows) == 16 and {"7", "250", "others"} <= set(matrix.columns)
    assert {sum(count for count, _ in row.cells) for row in matrix.rows} == {9, 59}
    assert matrix.wrong == sum(count for (true, guess), count in pairs.items() if true != guess)
