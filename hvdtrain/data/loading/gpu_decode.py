"""Implements --gpu-decode: loaders only read the JPEG files, and the device decodes them with torchcodec and crops."""

import importlib.util
import io
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from hvdtrain.data.augmentation.transforms import Crop, Transform
from hvdtrain.data.decoding.decode import Pixels
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.decoding.orientation import Turn
from hvdtrain.data.decoding.sizes import sides
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.split import Batch, Split
from hvdtrain.errors import extra, one_line
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.storage.cache import Cache, Piece
from hvdtrain.system.terminal import note


@dataclass(frozen=True)
class _Undecoded:
    request: BatchRequest
    files: dict[int, tuple[bytes, Turn, Crop]]  # by place in the batch
    ready: dict[int, Pixels]  # images in other formats, which the loader has cropped


def _decoded(files: list[bytes], device: torch.device) -> list[Tensor]:
    from torchcodec.decoders import decode_jpeg

    if device.type == "cuda":
        # nvJPEG's hardware decoder does not wait for the stream, and may be given memory that the last batch's crops
        # still read. This is the prefetch stream and its thread, so training does not wait.
        torch.cuda.current_stream(device).synchronize()
    return list(decode_jpeg([torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files], device=device))


def _flipped(image: Tensor, *, across: bool, down: bool) -> Tensor:
    return image.flip([dim for dim, flips in ((-1, across), (-2, down)) if flips])


def _upright(image: Tensor, turn: Turn) -> Tensor:
    if turn.flips_across or turn.flips_down:
        image = _flipped(image, across=turn.flips_across, down=turn.flips_down)
    return image.transpose(1, 2) if turn.transposes else image


def decoder_problem(device: torch.device) -> str | None:
    """Decodes a test JPEG on the device, and returns the error's text if that fails, or None.

    Each torchcodec wheel is built for one CUDA version, which may differ from torch's. If torchcodec is not installed
    at all, this raises an InputError that names the extra.
    """
    if importlib.util.find_spec("torchcodec") is None:
        extra("torchcodec", "torchcodec", "--gpu-decode")
    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, "JPEG")
    try:
        _decoded([file.getvalue()], device)
    except (ImportError, OSError, RuntimeError) as error:
        return one_line(error)
    return None


class DecodedOnDevice(Split):
    """Wraps a training split so that its JPEG files are decoded on the device, with the same random crops.

    A batch with a damaged image is loaded on the CPU as usual, where unreadable images are counted and skipped.
    """

    needs_thread = True

    def __init__(self, split: ImageSplit) -> None:
        self.split = split
        self._fallbacks = 0

    @property
    def transform(self) -> Transform:
        return self.split.transform

    def __len__(self) -> int:
        return len(self.split)

    @property
    def cache(self) -> Cache | None:
        return self.split.cache

    def pieces(self, request: BatchRequest) -> Iterable[Piece]:
        return self.split.pieces(request)

    def shard_sizes(self) -> NDArray[np.int64] | None:
        return self.split.shard_sizes()

    def targets(self) -> NDArray[np.int64]:
        return self.split.targets()

    def class_counts(self, classes: int) -> NDArray[np.int64]:
        return self.split.class_counts(classes)

    def strata(self) -> NDArray[np.int64]:
        return self.split.strata()

    def fingerprint(self) -> str:
        return self.split.fingerprint()

    def load(self, request: BatchRequest) -> Batch:
        if request.seeds is None:
            return self.split.load(request)
        images, targets, crop = _Undecoded(request, {}, {}), [], self.split.transform_for(request)
        all_draws = self.split.draws(request)
        try:
            for place, (read, draws) in enumerate(zip(self.split.readers(request), all_draws, strict=True)):
                picture, target = read()
                targets.append(target)
                if picture.jpeg:
                    # torchcodec would follow an EXIF tag even in a run that keeps the stored orientation.
                    images.files[place] = picture.jpeg.without_metadata(), picture.turn, crop.choose(picture, draws)
                else:
                    images.ready[place] = np.empty((*sides(crop.size), 3), np.uint8)
                    crop(picture, draws, images.ready[place])
        except Unreadable:
            return self.split.load(request)
        return Batch(images, self.split.batch_targets(targets), len(targets), rows=request.indices)

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        if isinstance(images := batch.inputs, _Undecoded):
            try:
                batch = batch._replace(inputs=self._decode(images, device))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._note_fallback(error)
                batch = self.split.load(images.request)
        return self.split.to_device(batch, device)

    def _note_fallback(self, error: Exception) -> None:
        self._fallbacks += 1
        if str(self._fallbacks).rstrip("0") == "1":  # the 1st, the 10th, the 100th
            note(
                f"--gpu-decode has left {self._fallbacks:,} of this worker's batches to one CPU thread, which is slow "
                f"({one_line(error)}). `hvdtrain pack` rewrites all images as plain JPEG files."
            )

    def _decode(self, images: _Undecoded, device: torch.device) -> Tensor:
        size = sides(self.split.transform_for(images.request).size)
        crops = {
            place: torch.from_numpy(x).permute(2, 0, 1)[None].to(device).float() for place, x in images.ready.items()
        }
        decoded = _decoded([data for data, _, _ in images.files.values()], device) if images.files else []
        for image, (place, (_, turn, (box, mode, across, down))) in zip(decoded, images.files.items(), strict=True):
            crop = _upright(image, turn)[None, :, box.top : box.top + box.height, box.left : box.left + box.width]
            crop = F.interpolate(crop.float(), size, mode=mode, antialias=True)
            crops[place] = _flipped(crop, across=across, down=down) if across or down else crop
        pixels = torch.cat([crops[place] for place in range(len(crops))]).round_().clamp_(0, 255)
        return pixels.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


def images_of(split: Split | None) -> ImageSplit | None:
    """Returns a split's images, wherever they are decoded, or None if it is a data set of the user's."""
    split = split.split if isinstance(split, DecodedOnDevice) else split
    return split if isinstance(split, ImageSplit) else None
