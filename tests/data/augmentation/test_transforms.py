import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as reference

from hvdtrain.data.augmentation.transforms import CentreCrop, RandomCropAndFlip, RandomShift, random_box
from hvdtrain.data.decoding.decode import Picture, open_picture
from hvdtrain.plan import randomness
from tests.support import needs, pictures

sides = st.integers(1, 400)


def draws(count, seed=0):
    return randomness.uniforms(randomness.sequence(seed, range(count)), RandomCropAndFlip.draws).tolist()


@given(sides, sides, st.integers(0, 1000))
def test_a_random_box_lies_inside_the_image(width, height, seed):
    left, top, across, down = random_box(width, height, 0.08, draws(1, seed)[0])
    assert 0 <= left < left + across <= width
    assert 0 <= top < top + down <= height


@pytest.mark.parametrize("size", [(500, 375), (100, 900)])
def test_random_boxes_are_distributed_like_torchvisions(size):
    torch.manual_seed(0)
    image = torch.empty(1, *size[::-1])
    theirs = [reference.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    ours = [random_box(*size, 0.08, row) for row in draws(3000)]
    difference = np.quantile(ours, [0.1, 0.5, 0.9], 0) - np.quantile(theirs, [0.1, 0.5, 0.9], 0)[:, [1, 0, 3, 2]]
    assert (abs(difference) < 0.04 * np.tile(size, 2)).all()


@given(st.integers(8, 120), st.integers(8, 120), st.integers(4, 40), st.integers(0, 9))
def test_validation_preprocessing_equals_torchvisions_bit_for_bit(width, height, size, margin):
    image, out = pictures.photo(width, height), np.empty((size, size, 3), np.uint8)
    CentreCrop(size, size + margin)(Picture(np.asarray(image)), [], out)
    assert np.array_equal(out, reference.CenterCrop(size)(reference.Resize(size + margin)(image)))


def test_training_crops_of_real_photos_stay_close_to_pillows():
    paths, errors = sorted((needs.imagenet_sample() / "val").glob("*/*")), {False: [], True: []}
    for path, row in zip(paths, draws(len(paths)), strict=True):
        image, ours = Image.open(path).convert("RGB"), np.empty((224, 224, 3), np.uint8)
        RandomCropAndFlip(224, 0.08)(open_picture(path.read_bytes(), rotate=False), row, ours)
        left, top, across, down = random_box(*image.size, 0.08, row)
        theirs = np.asarray(reference.functional.resized_crop(image, top, left, down, across, [224, 224]))
        errors[min(across, down) >= 448].append(abs(ours.astype(int) - (theirs[:, ::-1] if row[-1] < 0.5 else theirs)))
    at_full_size, shrunk_while_decoding = errors[False], errors[True]
    assert np.max(at_full_size) <= 1
    assert np.mean(shrunk_while_decoding) < 4  # their edges move by up to half a pixel


def test_a_long_thin_strip_is_not_enlarged_whole():
    strip, out = np.zeros((2, 60_000, 3), np.uint8), np.empty((224, 224, 3), np.uint8)
    strip[:, 29_990:30_010] = 200
    CentreCrop(224, 256)(Picture(strip), [], out)
    assert (out == 200).all()


def test_small_images_shift_and_only_some_kinds_flip():
    pixels, out = np.arange(1, 49, dtype=np.uint8).reshape(4, 4, 3), np.empty((4, 4, 3), np.uint8)
    RandomShift(4, 1, flips=False)(Picture(pixels), [0.9, 0.5, 0], out)
    assert np.array_equal(out[:, :3], pixels[:, 1:])
    assert not out[:, 3].any()
    RandomShift(4, 1, flips=True)(Picture(pixels), [0.5, 0.5, 0], out)
    assert np.array_equal(out, pixels[:, ::-1])
