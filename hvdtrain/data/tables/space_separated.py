"""Cuts lines into cells at their spaces, although a name or a label may hold spaces too.

A name is always one cell. If all lines then have equally many words, each word is a cell. Otherwise the numbers and
splits at either end of the lines are cells, and the words between them are one, such as `great dane`.
"""

import re
from collections.abc import Callable

from hvdtrain.data.formats.listing import ARRAYS, EXTENSIONS, is_image_or_array
from hvdtrain.data.formats.vocabulary import split_named

NUMBER = re.compile(r"[-+]?(\d+|\d*[.,]\d+|\d+\.)([eE][-+]?\d+)?")
_SPACE_AFTER_NAME = re.compile(rf"(?i)[^\t,;|]*?({'|'.join(map(re.escape, (*EXTENSIONS, ARRAYS)))}) +[^\s,;|]")
_WORD = re.compile(r'"[^"]*"(?!\S)|\S+')
_MOST_WORDS_IN_A_NAME = 24
_MOST_LINES_ABOVE = 10  # a title and a header


def has_space_after_name(line: str) -> bool:
    """Returns whether an image's file name is followed by a space and more text, with no separator before that."""
    return bool(_SPACE_AFTER_NAME.match(line))


def rows(lines: list[str], is_name: Callable[[str], bool]) -> list[list[str]]:
    """Returns the cells of each line."""
    split = [_words(line, is_name) for line in lines]
    filled = list(filter(None, split))
    body = [words for words in filled if any(map(is_image_or_array, words))]
    body = body or filled[min(_MOST_LINES_ABOVE, len(filled) // 3) :]
    if len(set(map(len, body))) <= 1 or all(NUMBER.fullmatch(word) for words in body for word in words[1:]):
        return split
    aligned = [re.split(r" {2,}|\t", line.strip()) for line in lines]
    if len({len(cells) for cells in aligned if cells[0]}) == 1 and max(map(len, aligned)) > 2:
        return aligned
    before, after = _columns_at_the_ends(body)
    return [_joined_between(words, before, after) for words in split]


def _words(line: str, is_name: Callable[[str], bool]) -> list[str]:
    """Splits a line into words, but keeps a name with spaces together."""
    words = line.split()
    if '"' not in line and (len(words) < 2 or is_image_or_array(words[0])):
        return words
    spans = [word.span() for word in _WORD.finditer(line)]
    words = [line[start:stop].strip('"') for start, stop in spans]
    end = next((place for place, word in enumerate(words) if is_image_or_array(word)), None)
    if end is None:  # a name without its extension comes first
        runs = [(0, last) for last in reversed(range(1, min(len(words), _MOST_WORDS_IN_A_NAME)))]
    elif "/" in words[end] and is_name(words[end]):
        runs = []
    else:
        runs = [(first, end) for first in range(max(0, end - _MOST_WORDS_IN_A_NAME), end)]
    for first, last in runs:
        if is_name(name := line[spans[first][0] : spans[last][1]]):
            return [*words[:first], name, *words[last + 1 :]]
    return words


def _columns_at_the_ends(body: list[list[str]]) -> tuple[int, int]:
    """Returns how many leading and how many trailing words are one-word columns: a file, a split or a number."""

    def is_column(place: int) -> bool:
        values = {words[place] for words in body}
        are_splits = len(values) > 1 and all(map(split_named, values))
        return are_splits or all(map(is_image_or_array, values)) or all(map(NUMBER.fullmatch, values))

    shortest = min(map(len, body))
    before = (
        0 if all(is_image_or_array(words[-1]) and len(words) > 1 for words in body) else 1
    )  # the name, if it is not last
    after = 0
    while before < shortest and is_column(before):
        before += 1
    while before + after < shortest - 1 and is_column(-1 - after):
        after += 1
    return before, after


def _joined_between(words: list[str], before: int, after: int) -> list[str]:
    stop = len(words) - after
    return [*words[:before], " ".join(words[before:stop]), *words[stop:]] if stop > before + 1 else words
