import shutil
from dataclasses import replace

import numpy as np
import pytest

from kiln.data.vision import dataset as dataset_module
from kiln.data.vision.dataset import PixelCache, Room
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.runtime.training import CPU

PIXELS = np.random.default_rng(0).integers(0, 255, (3, 10, 20, 3), np.uint8)


@pytest.fixture
def paths(image_folder):
    return [str(image_folder / f"red/{number}.png") for number in range(3)]


@pytest.fixture
def room(tmp_path):
    return Room(folder=tmp_path / "cache", most_bytes=10**6, free_bytes=0)


def fill(cache):
    for index, pixels in enumerate(PIXELS):
        if cache.get(index) is None:
            cache.put(index, pixels)
    return [np.array_equal(cache.get(index), pixels) for index, pixels in enumerate(PIXELS)]


def test_ranks_share_it_and_the_last_one_out_removes_it(room, paths):
    first, second = PixelCache(room, paths, "view"), PixelCache(room, paths, "view")
    assert fill(first) == [True] * 3
    first.close()
    assert np.array_equal(second.get(2), PIXELS[2])
    second.close()
    assert not list(room.folder.iterdir())


def test_a_changed_file_or_transform_invalidates_it(room, paths):
    fill(PixelCache(room, paths, "view"))
    assert PixelCache(room, paths, "another view").get(0) is None
    shutil.copy(paths[1], paths[0])
    assert PixelCache(room, paths, "view").get(0) is None


def test_it_respects_its_size_limit_and_empties_when_the_disk_fills(room, paths):
    free = shutil.disk_usage(room.folder.parent).free
    assert fill(PixelCache(replace(room, most_bytes=1300), paths, "small")) == [True, True, False]
    assert fill(PixelCache(replace(room, free_bytes=int(1.5 * free)), paths, "tight")) == [False] * 3
    roomy = PixelCache(room, paths, "full")
    fill(roomy)
    PixelCache(replace(room, free_bytes=3 * free), paths, "full").get(0)  # a rank that sees less room
    assert fill(roomy) == [False] * 3
    assert sorted(path.stat().st_size for path in room.folder.glob("*[0-9a-f]")) == [40, 40, 40 + 1216]


def test_later_epochs_decode_nothing_and_the_result_is_the_same_without_it(image_folder, tmp_path, monkeypatch):
    read, decode = [], dataset_module.read_image
    monkeypatch.setattr(dataset_module, "read_image", lambda *given: read.append(given) or decode(*given))
    monkeypatch.setattr("kiln.trainer.planner._FREE_FOR_OTHERS", 0)

    def run(**flags):
        read.clear()
        asked = Settings(data=image_folder, model="small-cnn", image_size=8, augment="crop", batch_size=11, epochs=3)
        fit(*open_task(replace(asked, out=tmp_path / "run", fresh=True, data_on_device=False, **flags)), CPU)
        return (tmp_path / "run/model.safetensors").read_bytes(), len(read)

    (cached, few), (plain, many), (forked, _) = (
        run(workers=0),
        run(pixel_cache=False),
        run(readers="processes", workers=2),
    )
    assert cached == plain == forked
    assert many - few == 2 * 36
