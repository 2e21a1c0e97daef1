"""The words by which the names of folders, files and columns say what they hold. docs/data.md lists them."""

import functools
import re

from hvdtrain.data.formats.listing import SplitName

NONE = "none"  # the value that turns --val-split, --group-column and --exclude off
LABEL_TITLES = (
    *("label", "labels", "class", "classname", "category", "target", "synset", "wnid", "classid", "labelid"),
    *("labelname", "categoryname", "categoryid", "classindex", "classlabel"),
)
NUMBER_TITLES = ("label", "labels", "target", "targets")  # of the column that --regression takes unasked
_SPLIT_OF_WORD: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "tst"), "test"),
}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "jpg", "jpgs", "jpeg", "pngimages", "leftimg", "data"}
_FILLERS = _IMAGE_WORDS | {"set", "dataset", "split", "dir", "folder", "v"}
_ANNOTATION_WORD = re.compile(
    r"masks?|annotations?|annots?|labels?|gts?|gt(fine|coarse)|groundtruths?|truth|segs?|segmentations?|trimaps?"
    r"|segmentation(class|object)|depth(map)?s?|mattes?"
)
_TWO_WORDS_AS_ONE = re.compile(r"^(train|training|val|valid|validation|dev|test|testing)(set|data|list|images|labels)$")
_GROUPS_FROM_WIDE_TO_NARROW = (
    "pat|subj|participant|volunteer|person|individual|animal|donor|plant|mrn",
    "case|group",
    "lesion|specimen|study|exam|video",
)
_ID = "(id|uid|no|nr|num|number|code|name|key|identifier|instanceuid)"
_GROUP_TITLE = re.compile(
    rf"(anon|anonymous|anonymi[sz]ed)?(patient|lesion|subject|participant|volunteer|slide|wsi|specimen|video){_ID}?"
    rf"|(case|study|exam|person|individual|animal|donor|plant|group){_ID}"
    r"|(series|scan|clip|sequence|seq|track)(id|uid|instanceuid)"
    r"|patid|subjid|mrn"
)


@functools.lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """Splits a name into lower-case words and drops its digits: trainLabels2 gives `train` and `labels`."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return tuple(" ".join(_TWO_WORDS_AS_ONE.sub(r"\1 \2", word) for word in found).split())


def title(name: str) -> str:
    """Reduces a column's title to its lower-case letters, so that `Class Name` and `class_name` are the same."""
    return re.sub(r"[^a-z]", "", name.lower())


def split_mentioned(name: str) -> SplitName | None:
    """Returns the one split that a name mentions among other words, as places365_val.txt does."""
    mentioned = {_SPLIT_OF_WORD[word] for word in words(name) if word in _SPLIT_OF_WORD}
    if mentioned == {"train", "val"}:
        return "train"
    return mentioned.pop() if len(mentioned) == 1 else None


def other_words(name: str) -> tuple[str, ...]:
    """Returns the words of a name that are neither a split nor a filler such as `set` or `images`."""
    return tuple(word for word in words(name) if word not in _SPLIT_OF_WORD and word not in _FILLERS)


@functools.lru_cache(4096)
def split_named(name: str) -> SplitName | None:
    """Returns the split of a name that says nothing else, such as Training or val2017, but not bullet_train."""
    return None if other_words(name) else split_mentioned(name)


def says_only_images(folder: str) -> bool:
    """Returns whether a folder's name says only that it holds images, as `images` and `JPEGImages` do."""
    return "".join(words(folder)) in _IMAGE_WORDS or words(folder) == ("leftimg", "bit")


def mentions_annotations(name: str) -> bool:
    """Returns whether one of a name's words is `mask`, `gt`, `labels` or the like."""
    return any(map(_ANNOTATION_WORD.fullmatch, words(name)))


def says_only_annotations(folder: str) -> bool:
    """Returns whether a folder's name is `masks`, `train_labels`, `SegmentationClass` or the like."""
    return bool(_ANNOTATION_WORD.fullmatch("".join(other_words(folder))))


@functools.lru_cache(4096)
def names_a_group(column: str) -> bool:
    """Returns whether a column's title plainly names a patient, a lesion or the like: `patient_id`, not `age`."""
    return bool(_GROUP_TITLE.fullmatch(title(column)))


def group_rank(column: str) -> int:
    """Returns 0 for a column of patients, and higher numbers for ever smaller groups, such as lesions and slides."""
    ranks = (rank for rank, kinds in enumerate(_GROUPS_FROM_WIDE_TO_NARROW) if re.search(kinds, title(column)))
    return next(ranks, len(_GROUPS_FROM_WIDE_TO_NARROW))


def names_a_split(key: str) -> bool:
    """Returns whether a key in an image's own JSON is one that holds its split."""
    return title(key) in ("split", "subset", "partition")
