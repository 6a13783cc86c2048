import multiprocessing
from collections import deque
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from kiln.data.loader import Loader, read_batch
from kiln.data.sampler import BatchIndexes, BatchSampler
from kiln.data.vision import augment as device_crop
from kiln.data.vision import dataset as dataset_module
from kiln.data.vision.augment import ImageTransform
from kiln.observe.events import Noted, Warned
from kiln.plan import Choice, Measurements, make_plan
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer import trainer
from kiln.trainer.fit import fit
from kiln.trainer.schedule import TrainSchedule
from tests.faults.runs import Folder
from tests.runtime.builtin_tasks import source_of
from tests.runtime.training import CPU, Recorder

HERE = torch.device("cpu")


def as_the_model_gets(batch):
    batch = batch.store.receive(batch) if batch.store else batch
    return (batch.store.gather(batch.tensors) if batch.store else batch.tensors) | {"weights": batch.weights}


def assert_as_on_the_host(source, batch, sampled):
    expected = as_the_model_gets(source.load_on_host(sampled))
    torch.testing.assert_close(as_the_model_gets(batch), expected, atol=0, rtol=0)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 72), st.integers(1, 300), st.booleans()), min_size=1, max_size=5),
    st.sampled_from(["crop", "crop", "crop", "shift", "none"]),
    st.integers(24, 40),
    st.integers(0, 999),
)
def test_the_device_gives_the_hosts_pixels_when_it_fills_and_when_it_is_full(shapes, augment, size, seed):
    rng = np.random.default_rng(seed)
    images = [rng.integers(0, 256, (*(sides[::-1] if tall else sides), 3), np.uint8) for *sides, tall in shapes]
    source, sampler = (
        source_of(images, ImageTransform(size=size, augment=augment)),
        BatchSampler(samples=len(images), batch_size=3, seed=seed),
    )
    for step in range(2 * sampler.steps_per_epoch):
        batch = read_batch(source, sampled := sampler.batch_indexes(step))
        assert "pixels" not in batch.tensors
        assert step < sampler.steps_per_epoch or batch.new_samples.content is None
        assert_as_on_the_host(source, batch, sampled)


def test_fine_stripes_turn_gray_and_not_into_a_pattern(monkeypatch):
    monkeypatch.setattr(device_crop, "WORKSPACE_BYTES", 1)  # one image at a time
    stripes = np.zeros((100, 100, 3), np.uint8)
    stripes[::2] = 255
    source = source_of([stripes, stripes.transpose(1, 0, 2)] * 4, ImageTransform(size=25, augment="crop"))
    pixels = as_the_model_gets(read_batch(source, BatchIndexes.of(range(8))))["pixels"][:, 1:-1, 1:-1]
    assert (pixels.float() - 127.5).abs().max() < 16


@pytest.fixture
def asked(image_folder, tmp_path):
    return Settings(
        data=image_folder,
        model="small-cnn",
        image_size=8,
        augment="crop",
        batch_size=11,
        epochs=3,
        out=tmp_path / "run",
    )


@pytest.mark.parametrize("loader", [{"workers": 0}, {"workers": 3}, {"workers": 2, "processes": True}])
def test_files_that_changed_or_broke_after_their_index_was_made(asked, loader):
    source = open_task(asked)[0].train_set
    source.open_store(HERE)
    larger, smaller, broken = source.data.images[:3]
    Image.new("RGB", (90, 70), "teal").save(larger)
    Image.new("RGB", (5, 9), "teal").save(smaller)
    with open(broken, "wb"):  # noqa: PTH123
        pass
    steps = list(map(BatchSampler(samples=len(source), batch_size=11, seed=0).batch_indexes, range(12)))
    with closing(Loader(prefetch=2, **loader)) as reader:
        for number, (batch, sampled) in enumerate(zip(reader.batches(source, steps), steps, strict=True)):
            if number == 8:  # prefetched batches hold only addresses
                source.store.free()
            assert [each.name for each in batch.unreadable] == [broken] * (2 in sampled.indexes)
            assert_as_on_the_host(source, batch, sampled)


def test_each_image_is_decoded_once_and_the_result_is_that_of_the_host(asked, tmp_path, monkeypatch):
    read, decode = [], dataset_module.read_image
    monkeypatch.setattr(dataset_module, "read_image", lambda *given: read.append(given) or decode(*given))
    counts = []
    for epochs in (2, 3):
        read.clear()
        summary = fit(*open_task(replace(asked, workers=0, epochs=epochs, fresh=True, pixel_cache=False)), CPU)
        counts.append(len(read))
    assert (summary["plan"]["data_on_device"]["value"], counts[0]) == (True, counts[1])
    fit(*open_task(replace(asked, data_on_device=False, out=tmp_path / "host")), CPU)
    assert Folder(asked.out).outcome() == Folder(tmp_path / "host").outcome()


def test_the_memory_is_given_back_before_the_micro_batch_shrinks(asked, tmp_path):
    task, settings = open_task(asked)
    recorder, prepare = Recorder(), task.prepare

    def short_of_memory(batch):
        store = task.train_set.store
        if store and not store.is_freed and store.has(np.arange(len(task.train_set))).all():
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")  # stands in for a GPU
        return prepare(batch)

    task.prepare = short_of_memory
    plan = fit(task, settings, CPU, sinks=[recorder])["plan"]
    assert (plan["data_on_device"]["value"], plan["micro_batch_size"]["value"]) == (False, 11)
    assert [note.message for note in recorder.of(Noted)] == [
        "memory ran out in step 3, which was retried without the images on the device"
    ]
    fit(*open_task(replace(asked, out=tmp_path / "whole")), CPU)
    assert Folder(asked.out).outcome() == Folder(tmp_path / "whole").outcome()


def test_a_device_that_crops_wrongly_is_not_used(asked, monkeypatch):
    crop, recorder = device_crop.Cropper.__call__, Recorder()
    monkeypatch.setattr(device_crop.Cropper, "__call__", lambda *given: crop(*given).flip(1))
    summary = fit(*open_task(replace(asked, data_on_device=True)), CPU, sinks=[recorder])
    assert (summary["status"], summary["plan"]["data_on_device"]["value"]) == ("done", False)
    assert any("device and CPU crops differ by" in warning.cause for warning in recorder.of(Warned))


def test_photos_that_are_too_large_to_crop_there_stay_on_the_host(asked):
    Image.new("RGB", (90, 70), "red").save(asked.data / "red/large.png")
    asked = replace(asked, val=asked.data, max_steps=5)
    assert fit(*open_task(asked), CPU)["plan"]["data_on_device"]["value"] is True
    choice = fit(*open_task(replace(asked, downscale=False, fresh=True)), CPU)["plan"]["data_on_device"]
    assert (choice["value"], "--no-downscale" in choice["reason"]) == (False, True)


def test_worker_processes_last_until_the_store_is_full_and_come_back_when_it_is_freed(asked):
    source, others, has_workers = open_task(asked)[0].train_set, len(multiprocessing.active_children()), []
    source.open_store(HERE)
    steps = [BatchIndexes.of([0, 1])] * 20 + [BatchIndexes.of(range(len(source)))] * 60
    with closing(Loader(workers=2, prefetch=2, processes=True)) as loader:
        for number, batch in enumerate(loader.batches(source, steps)):
            as_the_model_gets(batch)
            has_workers.append(len(multiprocessing.active_children()) > others)
            if number == 40:
                source.store.free()
    assert [has_workers[number] for number in (0, 15, 35, 65)] == [True, True, False, True]


@pytest.mark.parametrize(("on_device", "seconds"), [(False, 1000), (True, 109)])
def test_a_dry_run_counts_the_wait_for_decoding_in_the_first_epoch_alone(on_device, seconds):
    schedule = TrainSchedule(
        sampler=BatchSampler(samples=100, batch_size=10, seed=0), steps=1000, peak_lr=1, warmup=0, decay="cosine"
    )
    log = SimpleNamespace(step_seconds=deque([1.0] * 8), wait_seconds=deque([0.9] * 8), validation_seconds=0)
    plan = replace(make_plan(CPU, Settings(), Measurements()), data_on_device=Choice(on_device, ""))
    found = trainer.estimate_full_run(schedule, trainer.shortened(schedule, 0, None), log, 0, plan, set_up=0)
    assert (found["estimated_seconds"], found.get("limit", {}).get("by")) == (seconds, "compute" if on_device else None)
