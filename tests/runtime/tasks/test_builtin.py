import shutil

import pytest
import torch

from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.builtin import open_task
from kiln.trainer.fit import fit
from tests.runtime.toy import whole
from tests.runtime.training import CPU, write_images


@pytest.mark.parametrize("seed", [1, 3])
def test_digits_pass_97_percent(tmp_path, seed):
    summary = fit(*open_task(Settings(seed=seed, out=tmp_path)), CPU)
    assert summary["val_accuracy"] >= 0.975
    assert summary["train_samples"] + summary["val_samples"] == 1797


def test_validation_classes_are_matched_by_name(image_folder, tmp_path):
    val = write_images(tmp_path / "val", each=2)
    shutil.rmtree(val / "blue")
    task, _ = open_task(Settings(data=image_folder, val=val, model="small-cnn"))
    assert whole(task.val_set).tensors["labels"].tolist() == [1, 1, 2, 2]
    (val / "red").rename(val / "Red")
    task, _ = open_task(Settings(data=image_folder, val=val, model="small-cnn"))
    assert sorted(whole(task.val_set).tensors["labels"].tolist()) == [1, 1, 2, 2]
    for name in ("Red", "green"):
        (val / name).rename(val / f"dark {name}")
    with pytest.raises(InputError, match="classes that --data lacks: dark"):
        open_task(Settings(data=image_folder, val=val, model="small-cnn"))


def test_the_wrong_level_of_folder_is_refused(image_folder):
    with pytest.raises(InputError, match="no class folders"):
        open_task(Settings(data=image_folder / "red"))
    with pytest.raises(InputError, match="one class, 'pictures'"):
        open_task(Settings(data=image_folder.parent, model="small-cnn"))


@pytest.mark.parametrize(("size", "augment"), [(32, "shift"), (224, "crop")])
def test_augmentation_suits_the_image_size(image_folder, size, augment):
    _, filled = open_task(Settings(data=image_folder, model="small-cnn", image_size=size))
    assert (filled.augment, filled.flip) == (augment, False)


def test_many_tiny_images_get_large_batches_and_no_shifts(image_folder):
    for number in range(10_000):
        (image_folder / "red" / f"more{number}.png").hardlink_to(image_folder / "red/0.png")
    task, filled = open_task(Settings(data=image_folder, val=image_folder, image_size=32))
    assert (filled.augment, task.defaults.batch_size, task.defaults.lr) == ("none", 128, pytest.approx(0.003))


def test_bytes_are_normalized_as_torchvision_does_it(image_folder):
    from torchvision.transforms.functional import normalize

    task, _ = open_task(Settings(data=image_folder, model="torchvision/resnet18", image_size=8))
    tensors = whole(task.val_set).tensors
    assert tensors["pixels"].dtype == torch.uint8
    expected = normalize(tensors["pixels"].permute(0, 3, 1, 2) / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(task.prepare(tensors)["pixels"], expected)


@pytest.mark.parametrize(("model", "size"), [("torchvision/squeezenet1_1", 8), ("test_vit", 8)])
def test_a_size_that_the_model_cannot_take_is_refused(image_folder, model, size):
    task, _ = open_task(Settings(data=image_folder, model=model, pretrained=False, image_size=size))
    with pytest.raises(InputError, match=r"(?s)cannot take images of 8 pixels.*--image-size \d+"):
        task.build_model()
