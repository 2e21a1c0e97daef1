"""What the names of folders, files and columns say about their content."""

import functools
import re

from hvdtrain.data.formats.listing import SplitName

_SPLIT_WORDS: dict[SplitName, str] = {
    "train": "train training trainval trn",
    "val": "val valid validation validate dev eval evaluation",
    "test": "test testing holdout tst",
}
_SPLITS = {word: split for split, known in _SPLIT_WORDS.items() for word in known.split()}
_IMAGES = {"image", "images", "img", "imgs", "jpegimages", "jpg", "jpgs", "jpeg", "pngimages", "leftimg", "data"}
_FILLERS = _IMAGES | {"set", "dataset", "split", "dir", "folder", "v"}
_ANNOTATIONS = re.compile(
    r"masks?|annotations?|annots?|labels?|gts?|gt(fine|coarse)|groundtruths?|truth|segs?|segmentations?|trimaps?"
    r"|segmentation(class|object)|depth(map)?s?|mattes?"
)
_JOINED = re.compile(r"^(train|training|val|valid|validation|dev|test|testing)(set|data|list|images|labels)$")


@functools.lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """In lower case and without digits: trainLabels2 has `train` and `labels`."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return tuple(" ".join(_JOINED.sub(r"\1 \2", word) for word in found).split())


def title(name: str) -> str:
    """A column's title, however it is spaced or capitalised."""
    return re.sub(r"[^a-z]", "", name.lower())


def split_in(name: str) -> SplitName | None:
    """The one split that the name mentions, as places365_val.txt does."""
    named = {_SPLITS[word] for word in words(name) if word in _SPLITS}
    return "train" if named == {"train", "val"} else named.pop() if len(named) == 1 else None


def beside_split(name: str) -> tuple[str, ...]:
    """The name's other words that mean something."""
    return tuple(word for word in words(name) if word not in _SPLITS and word not in _FILLERS)


@functools.lru_cache(4096)
def split_named(name: str) -> SplitName | None:
    """The split of a name that says nothing else, such as Training, val2017 or test_set. A bullet_train has none."""
    return None if beside_split(name) else split_in(name)


def is_container(folder: str) -> bool:
    """Whether its name says only that it holds images."""
    return bool(words(folder)) and ("".join(words(folder)) in _IMAGES or words(folder) == ("leftimg", "bit"))


def may_be_a_class(container: str) -> bool:
    """Documents are sorted into text, table and image."""
    return words(container) in (("image",), ("data",))


def mentions_annotations(name: str) -> bool:
    return any(map(_ANNOTATIONS.fullmatch, words(name)))


def is_annotations(folder: str) -> bool:
    return bool(_ANNOTATIONS.fullmatch("".join(beside_split(folder))))
