"""What is asked of one folder's labels."""

from typing import NamedTuple

from hvdtrain.data.discovery.class_folders import Level
from hvdtrain.data.formats.listing import SplitName
from hvdtrain.data.tables.columns import ColumnFlags


class Request(NamedTuple):
    split: SplitName  # whose flags the messages name
    file: str | None
    columns: ColumnFlags
    level: Level
    only: SplitName | None = None  # None if label files may split these images
    training_folder: str | None = None  # beside this one
    has_test_folder: bool = False  # beside this one
    shares_folder: bool = False  # the other split's label file picks from it too

    @property
    def is_whole(self) -> bool:
        """Whether no other split lies beside it."""
        return not (self.only or self.has_test_folder)
