"""Datasets that the releases of format 1 read otherwise than a new run does. Never change one: see data-facts.json."""

import json
import zipfile

from tests.runtime.training import write_images

POLISH = "zażółć gęślą jaźń, bo ćma źle śpi"
CHINESE = "这家店的菜很好吃，送餐也很快，下次还会再来"


def reviews(path, numbers, text="this is review number", encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("text,label\n" + "".join(f'"{text} {n}",{n % 2}\n' for n in numbers), encoding)
    return path


def lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def validated_on_test(folder):
    reviews(folder / "train.csv", range(40)), reviews(folder / "test.csv", range(40, 52))
    return {"data": folder}


def trained_on_test(folder):
    reviews(folder / "reviews.csv", range(40)), reviews(folder / "test.csv", range(40, 52))
    return {"data": folder}


def overlap(folder):
    return {"data": reviews(folder / "a.csv", range(40)), "val": reviews(folder / "b.csv", range(35, 45))}


def subfolder(folder):
    reviews(folder / "data/train.csv", range(40)), reviews(folder / "data/dev.csv", range(40, 52))
    return {"data": folder}


def constant_split(folder):
    rows = [{"text": f"this is review number {n}", "split": "train", "grade": n / 7} for n in range(40)]
    return {"data": lines(folder / "a.jsonl", rows)}


def genre_or_score(folder):
    rows = [{"text": f"this is review number {n}", "genre": "ab"[n % 2], "score": n / 7} for n in range(40)]
    return {"data": lines(folder / "a.jsonl", rows)}


def split_column(folder):
    rows = [{"text": f"review number {n}", "label": n % 2, "split": "test" if n > 30 else "train"} for n in range(40)]
    return {"data": lines(folder / "a.jsonl", rows)}


def total_row(folder):
    (folder / "a.csv").write_text(
        "text,price\n" + "".join(f"item number {n},{n}.5\n" for n in range(40)) + "Total,800\n"
    )
    return {"data": folder / "a.csv"}


def polish(folder):
    return {"data": reviews(folder / "a.csv", range(40), f"this is review number {POLISH}", "cp1250")}


def western(folder):
    return {"data": reviews(folder / "a.csv", range(40), "this is the review of a café, très bon", "cp1252")}


def gbk(folder):
    return {"data": reviews(folder / "a.csv", range(40), CHINESE, "gbk")}


def pairs(folder):
    rows = [{"premise": f"the film {n // 4}", "hypothesis": f"it is good {n}", "label": n % 2} for n in range(60)]
    return {"data": lines(folder / "a.jsonl", rows)}


def documents(folder):
    for name in ("a", "b", "test"):
        (folder / f"{name}.txt").write_text("".join(f"line {n} of the document {name}\n" for n in range(200)))
    return {"data": folder, "objective": "causal-lm"}


def chats(folder):
    def turns(n):
        answer = {"role": "assistant", "content": f"answer {n}", "loss": False, "reasoning_content": "hm"}
        return [{"role": "user", "content": f"question {n // 4}"}, answer]

    return {"data": lines(folder / "a.jsonl", [{"messages": turns(n), "rejected_response": "no"} for n in range(60)])}


def images_and_test(folder):
    write_images(folder / "train", each=6), write_images(folder / "test", each=2, seed=1)
    return {"data": folder}


def zipped_images(folder):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        for path in sorted(write_images(folder / "images", each=6).glob("*/*")):
            archive.write(path, path.relative_to(folder))
    return {"data": folder / "a.zip"}


def pooled_metadata(folder):
    for seed, split in enumerate(("train", "test")):
        files = sorted(write_images(folder / split, each=4, seed=seed).glob("*/*"))
        rows = [{"file_name": f"{file.parent.name}/{file.name}", "label": file.parent.name} for file in files]
        lines(folder / split / "metadata.jsonl", rows)
    return {"data": folder, "images": folder}
