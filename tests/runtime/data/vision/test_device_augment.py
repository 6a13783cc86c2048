import torch
from torchvision.transforms import functional

from kiln.data.vision.augment import DeviceAugment

IMAGE = torch.randint(80, 170, (3, 20, 20), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def augmented(**amounts):
    device_augment = DeviceAugment(**amounts)
    augment_params = torch.rand(200, device_augment.augment_params, generator=torch.Generator().manual_seed(0))
    return device_augment.apply(
        IMAGE.expand(200, -1, -1, -1), augment_params, blank=torch.zeros(1, 3, 1, 1)
    ), augment_params


def test_about_half_of_one_batch_is_flipped():
    images, _ = augmented(flip=True)
    flipped, plain = ((images == expected).flatten(1).all(1) for expected in (IMAGE.flip(2), IMAGE))
    assert (flipped ^ plain).all()
    assert 80 < flipped.sum() < 120


def test_jitter_is_torchvisions_with_each_samples_own_factors():
    images, augment_params = augmented(jitter=0.2)
    for image, (brightness, contrast, saturation) in zip(
        images, (0.8 + 0.4 * augment_params[:, 1:4]).tolist(), strict=True
    ):
        expected = functional.adjust_contrast(functional.adjust_brightness(IMAGE / 255, brightness), contrast)
        torch.testing.assert_close(image, 255 * functional.adjust_saturation(expected, saturation), atol=0.05, rtol=0)


def test_each_erased_sample_loses_a_rectangle_of_its_own():
    masks = [mask for mask in (augmented(erase=0.5)[0] == 0).all(1) if mask.any()]
    assert 80 < len(masks) < 120
    assert all(mask.sum() == mask.any(0).sum() * mask.any(1).sum() <= 0.3 * 400 for mask in masks)
    assert len({mask.numpy().tobytes() for mask in masks}) == len(masks)
