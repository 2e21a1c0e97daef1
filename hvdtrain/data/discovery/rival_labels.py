"""Reports tables and files that could also label a listing's images, but were not chosen."""

from hvdtrain.data.discovery.nearby_tables import NearbyTables
from hvdtrain.data.discovery.request import Request
from hvdtrain.data.discovery.sidecars import Sidecars
from hvdtrain.data.discovery.table_labels import TableLabels, agree
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.tables.label_file import LabelFile, Labels
from hvdtrain.system.text import quoted


class RivalLabels:
    """Each method adds what it finds to the listing's `unexplained`, or to its `notices` if it is harmless."""

    def __init__(
        self,
        listing: Listing,
        request: Request,
        tables: NearbyTables,
        table_labels: TableLabels,
        sidecars: Sidecars,
        where: str,
    ) -> None:
        self._listing, self._request, self._where = listing, request, where
        self._tables, self._table_labels, self._sidecars = tables, table_labels, sidecars

    def note_numbers_beside_folders(self, opened: list[LabelFile]) -> None:
        """Folders may be numbered by year or by batch, so they are the targets only if nothing else could be."""
        listing, keep = self._listing, "If the folders' names are the numbers, add --class-folders top."
        for file in opened:
            if file.is_for_testing or file.file in self._tables.joined or not file.columns.label_candidates():
                continue
            flag = f"{self._request.flag_prefix}-labels {quoted(file.file)}"
            if file.columns.says_predicted:
                listing.notices.append(f"The numbers are the folders. To take them from {file.file}, add {flag}")
            else:
                listing.unexplained.append(f"{file.file} may hold the targets. Take those with {flag}. {keep}")
        if self._sidecars.are_beside_most_images and (key := self._sidecars.number_key):
            listing.unexplained.append(
                f"The files beside the images, such as {self._sidecars.example}, may hold the targets. Name their key, "
                f"as in --label-column {quoted(key)}. {keep}"
            )

    def check_tables_of_folders(self, by_folders: Labels, opened: list[LabelFile]) -> None:
        about_images = {file.file for file in opened}
        others = [file for file in self._tables.worth_reading(has_labels=True) if file not in about_images]
        folders = sorted(filter(None, set(by_folders.of_images))) if others else []
        if others and (file := self._tables.labelling_the_folders(others, folders)):
            self._listing.unexplained.append(
                f"{file} gives labels to the folders of {self._where}, so those may be no classes. Give it a row for "
                "each image and name it with --train-labels, or add --class-folders top."
            )

    def check_tables_beside_shards(self, labels: Labels) -> None:
        """Shards bring their own labels and splits, so a table that names their images must say the same."""
        request = self._request
        for file in self._tables.about_this_folder(self._tables.worth_reading(has_labels=True), has_labels=True):
            divides = file.columns.split and not request.only and len(set(file.columns.split.meanings.values())) > 1
            if divides or self._table_labels.contradicts(file, labels.of_images):
                self._listing.unexplained.append(
                    f"{file.file} gives the images in {self._where} other labels or splits than the shards do. Use it "
                    f"with {request.flag_prefix}-labels {quoted(file.file)}, or leave it out with "
                    f"--exclude {quoted(file.file.name)}"
                )

    def check_sidecars(self, labels: Labels, flag_to_keep: str) -> None:
        """Notes files beside the images that give other labels than those which were taken."""
        sidecars, flags = self._sidecars, self._request.columns
        if flags.label_column or not (sidecars.has_labels or sidecars.other_label_key):
            return
        key = None if sidecars.has_labels else sidecars.other_label_key
        pairs = zip(sidecars.labels(key), labels.of_images, strict=True)
        if agree((theirs, ours) for theirs, ours in pairs if theirs):
            return
        problem = f"The files beside the images, such as {sidecars.example}, give them other classes"
        if sidecars.are_beside_most_images:
            self._listing.unexplained.append(
                f"{problem}. Take those with --label-column {quoted(key or 'label')}, or ignore them with "
                f"{flag_to_keep}"
            )
        else:
            self._listing.notices.append(f"{problem}. Since most images have no such file, they are not used.")
