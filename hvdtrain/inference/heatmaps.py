"""Names and writes the files of `predict --heatmaps`."""

import io
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from PIL import Image, PngImagePlugin

from hvdtrain.errors import InputError
from hvdtrain.system import files, heartbeat
from hvdtrain.system.address import require_local
from hvdtrain.system.outputs import Output

_FLAG = "--heatmaps"
_MARK = "hvdtrain predict --heatmaps"  # in a file's metadata, by which a later command knows that it may replace it
_LONGEST_PART, _LONGEST_NAME = 200, 1000  # in bytes
_NUMBERED = re.compile(r"\.row\d+$")


def encoded(picture: Image.Image) -> bytes:
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", _MARK)
    picture.save(content := io.BytesIO(), "PNG", pnginfo=metadata, compress_level=1)
    return content.getvalue()


class FileNames:
    """Gives each image in turn a relative path that no other gets, even on a file system that ignores case.

    `cats/tom.jpg` gets `cats/tom.jpg.png`. A name that is taken, or is no plain path, is flattened and gets the number
    of its row in the table: `../tom.jpg` becomes `tom.jpg.row7.png`.
    """

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._row = 0

    def next(self, image: str) -> str:
        self._row += 1
        key = unicodedata.normalize("NFC", image).casefold()
        if _is_plain(image) and key not in self._taken:
            self._taken.add(key)
            return f"{image}.png"
        flat = re.sub(r"[^A-Za-z0-9.-]+", "_", image)[-_LONGEST_PART:].lstrip("._")
        return f"{flat or 'image'}.row{self._row}.png"


def _is_plain(image: str) -> bool:
    if not image.isprintable() or len(image.encode()) > _LONGEST_NAME or _NUMBERED.search(image.lower()):
        return False
    parts = image.split("/")
    has_folder_like_a_map = any(part.lower().endswith(".png") for part in parts[:-1])
    are_names = all(part not in ("", ".", "..") and len(part.encode()) <= _LONGEST_PART for part in parts)
    return are_names and not has_folder_like_a_map


class MapFolder:
    """The folder of heat maps for the images at `images`. It is told of every image, in the order of the table."""

    def __init__(self, path: Path, images: str) -> None:
        self._path, self._names = path, FileNames()
        self._real, self._real_images = Path(os.path.realpath(path)), Path(os.path.realpath(images))

    @heartbeat.doing("working", "checking the folder of heat maps")
    def require_free(self, image_names: Iterable[str]) -> None:
        """Refuses the command, before the work begins, if any of these images' maps must not be written."""
        require_local(self._path, _FLAG)
        names = FileNames()
        for image in image_names:
            heartbeat.beat()
            output = self._output(names.next(image))
            if any(os.path.lexists(path) and not path.is_dir() for path in output.path.parents):
                raise InputError(f"{_FLAG} {output.path} cannot be written, since a file has the name of its folder.")
            if os.path.lexists(output.path):
                output.require_free()
        files.require_writable(self._path / "map.png", _FLAG)

    def add(self, image: str, content: bytes) -> None:
        """Writes the next image's map. An image that could not be read has no content, and gets no file."""
        output = self._output(self._names.next(image))
        if content:
            files.require_writable(output.path, _FLAG)
            with output.writing() as file:
                file.write(content)

    def _output(self, name: str) -> Output:
        output = Output(self._path / name, _FLAG, "a heat map", _is_heat_map)
        if output.target.is_relative_to(self._real_images):
            raise InputError(f"{_FLAG} {self._path} would put maps among the images. Choose a folder outside of them.")
        if not output.target.is_relative_to(self._real):
            raise InputError(f"{_FLAG} {output.path} leads out of the folder by a link. Remove it, or choose another.")
        return output


def _is_heat_map(path: Path) -> bool:
    with Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == _MARK
