"""A zip archive: its data file, the shards of one, or its documents, read one after another."""

import io
import shutil
import tempfile
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, cast

from tuneyard.common.sizes import size_text
from tuneyard.data.files import archive_files, archive_images, limits
from tuneyard.data.files.base import SAMPLE_BYTES, Container, InputFile, Record
from tuneyard.data.files.foreign import NEEDS_SEEKING
from tuneyard.data.reading.problems import FileError, ProblemLog, RowError, quote, quote_all
from tuneyard.data.shapes.cells import decoded, texts
from tuneyard.data.shapes.image_marks import sources_of

Opener = Callable[[BinaryIO, InputFile], Container]

_NO_TABLE = (
    "No table was found that could name the images. Remove what stands above and below it, or set `skip_lines`. "
    "If the file is plain text, set `sample_by`."
)
_SAMPLED_NAMES = 1000
_SAMPLED_ROWS = 200
_SAMPLED_DATA_FILES = 8
_SAMPLED_IMAGE_BYTES = 16 * 2**20
# The comment on an image of which a sample has only the name.
_LEFT_OUT = b"left out of the sample"


def open_zip(file: BinaryIO) -> zipfile.ZipFile:
    with _unpacking():
        # ZipFile holds the whole list in memory, and has no public way to ask for its size first.
        end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
        if end and end[zipfile._ECD_SIZE] > limits.MAX_ARCHIVE_LIST_BYTES:  # type: ignore[attr-defined]
            limit = size_text(limits.MAX_ARCHIVE_LIST_BYTES)
            raise FileError(f"The zip archive's list of files is over the limit of {limit}. Join them into JSONL.")
        return zipfile.ZipFile(file)


class Archive(Container):
    name = "zip"

    def __init__(
        self, archive: zipfile.ZipFile, input_file: InputFile, open_rows: Opener, open_document: Opener
    ) -> None:
        self._archive, self._input = archive, input_file
        self._open_rows, self._open_document = open_rows, open_document
        self._files = archive_files.listed(archive.infolist())
        self._images = list(filter(archive_files.is_image, self._files))
        self._encoding = archive_images.encoding_of_names(self._files, input_file.options.encoding)
        self._unread_images = set(self._images)
        self._current: Container | None = None
        # Each file that has been opened, after how many lines.
        self._starts: list[tuple[int, str]] = []
        if any(file.filename in ("[Content_Types].xml", "mimetype") for file in self._files):
            raise FileError("The file is an office document or an e-book. Save it as plain text, CSV or xlsx.")

    def records(self) -> Iterator[Record]:
        input_file = self._input
        chosen = archive_files.choose(self._files, input_file.options, input_file.log)
        if all(map(archive_files.is_image, chosen)):
            yield from self._labelled(chosen)
            return
        # zipfile never unpacks more than an entry declares, so the declared sizes can be trusted.
        total = max(1, sum(file.file_size for file in chosen))
        if total > input_file.most_bytes:
            raise FileError(
                f"The zip archive expands to more than {size_text(input_file.most_bytes)}, the limit for one of its "
                f"size. Upload its data uncompressed, in files of up to {size_text(limits.MAX_FILE_BYTES)}."
            )
        opener = self._opener(chosen)
        if len(chosen) > 1:
            message = f"{len(chosen):,} files were read in the order of their names, and lines count on through them."
            input_file.log.about_file("notice", message)
        # A table is parsed well ahead of its images, so they count towards the progress too.
        weight = total / (total + sum(file.file_size for file in self._images))
        done = lines_before = 0
        for file in chosen:
            line, part = 0, _part_of(input_file, done / total, file.file_size / total, weight)
            self._starts.append((lines_before, archive_images.path_of(file, self._encoding)))
            try:
                with self._opened(file, opener, part) as self._current:
                    is_guessed = self._current.name == "text" and not input_file.options.sample_by
                    if is_guessed and self._images[1:] and not archive_files.are_documents([file]):
                        raise FileError(_NO_TABLE)
                    for line, value, size in self._current.records():
                        if isinstance(value, RowError) and len(chosen) > 1:
                            value = RowError(value.kind, f"In {quote(file.filename)}, line {line}: {value.message}")
                        yield lines_before + line, value, size
                    self.columns += tuple(name for name in self._current.columns if name not in self.columns)
                    self.lost_rows |= self._current.lost_rows
            except FileError as error:
                error.message = f"In {quote(file.filename)}: {error.message}"
                raise
            done, lines_before = done + file.file_size, lines_before + line

    def find_image(self, name: str, line: int = 1) -> list[zipfile.ZipInfo]:
        """Those that the row on this line can mean by the name."""
        if not (name and self._images):
            return []
        data_file = self._starts[max(0, bisect_left(self._starts, (line,)) - 1)][1] if self._starts else ""
        return self._finder.find(name, data_file)

    def read_image(self, file: zipfile.ZipInfo) -> bytes | None:
        """None where a sample has only its name."""
        self._unread_images.discard(file)
        self._input.progress(1 - len(self._unread_images) / len(self._images))
        if file.comment == _LEFT_OUT:
            return None
        with _Member(self._archive, file) as member:
            return member.read(file.file_size)

    def finish(self, rows: int) -> None:
        if (
            rows
            and self._starts
            and (unread := [file.filename for file in self._images if file in self._unread_images])
        ):
            message = f"Images of the zip archive that no row names: {quote_all(unread)}."
            if len(unread) == len(self._images) >= max(2, rows / 2):
                fix = "To train on them, name each in a column `image` of a CSV or JSONL file, or map `images`."
                self._input.log.about_file("warning", f"{message} {fix}")
            else:
                self._input.log.about_file("notice", message)

    @cached_property
    def _finder(self) -> archive_images.ImageFinder:
        return archive_images.ImageFinder(self._images, self._encoding)

    def _labelled(self, images: list[zipfile.ZipInfo]) -> Iterator[Record]:
        if not self._input.options.files:
            archive_images.require_one_split(images, self._encoding)
        self.columns = ("image", "label")
        for line, record in enumerate(archive_images.labelled(images, self._encoding), 1):
            yield line, record, 100

    def reread(self) -> Any:
        assert self._current is not None
        return self._current.reread()

    def write_sample(self, target: Path) -> None:
        """The start of the chosen files, then of others that could be chosen. The rest keep only their names."""
        chosen: list[zipfile.ZipInfo] = []
        with suppress(FileError):
            chosen = archive_files.choose(self._files, self._input.options, ProblemLog())
        taken = {*chosen, *self._images}
        chosen = [file for file in chosen if not archive_files.is_image(file)]
        others = [file for file in self._files if file not in taken]
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as sample:
            for files, room in ((chosen, SAMPLE_BYTES), (others, 4 * SAMPLE_BYTES)):
                for name, file in {file.filename: file for file in files[:_SAMPLED_NAMES]}.items():
                    start = self._start_of(file) if room > 0 else b""
                    sample.writestr(name, start)
                    room -= len(start)
            if self._images:
                self._sample_images(sample, (chosen + others)[:_SAMPLED_DATA_FILES])

    def _sample_images(self, sample: zipfile.ZipFile, data_files: list[zipfile.ZipInfo]) -> None:
        """Those of the first rows, however the archive is read. Past the room for them, only their names."""
        encoding = self._encoding
        splits = islice(archive_images.splits_of(self._images, encoding).values(), _SAMPLED_DATA_FILES)
        lists = [named for file in data_files if (named := self._named_in(file))]
        lists = lists or [archive_images.in_turns(images, encoding)[:_SAMPLED_ROWS] for images in splits]
        wanted = dict.fromkeys(file for turn in zip_longest(*lists) for file in turn if file)
        room, written = _SAMPLED_IMAGE_BYTES, set()
        for file in [*wanted, *self._images[:_SAMPLED_NAMES]]:
            if (entry := zipfile.ZipInfo(archive_images.path_of(file, encoding))).filename in written:
                continue
            written.add(entry.filename)
            data = b""
            if file in wanted and file.file_size <= room:
                with suppress(FileError), _Member(self._archive, file) as member:
                    data, room = member.read(file.file_size), room - file.file_size
            else:
                entry.comment = _LEFT_OUT
            sample.writestr(entry, data)

    def _named_in(self, file: zipfile.ZipInfo) -> list[zipfile.ZipInfo]:
        path, found = archive_images.path_of(file, self._encoding), []
        if file.file_size <= self._input.most_bytes:
            with suppress(FileError), self._opened(file, self._open_rows, self._input) as container:
                for _, record, _ in islice(container.records(), _SAMPLED_ROWS):
                    cells = list(map(decoded, record.values())) if type(record) is dict else record
                    names = (
                        name for text in islice(texts(cells), 200) if len(text) < 1000 for name in sources_of(text)
                    )
                    found += [image for name in names if name for image in self._finder.find(name, path)]
        return found

    def _start_of(self, file: zipfile.ZipInfo) -> bytes:
        if SAMPLE_BYTES < file.file_size <= self._input.most_bytes:
            with (
                suppress(FileError),
                tempfile.TemporaryDirectory() as scratch,
                self._opened(file, self._open_rows, self._input) as container,
            ):
                container.write_sample(Path(scratch, "start"))
                return Path(scratch, "start").read_bytes()
        with suppress(FileError), _Member(self._archive, file) as member:
            return member.read(SAMPLE_BYTES)
        return b""

    def _opener(self, chosen: list[zipfile.ZipInfo]) -> Opener:
        has_documents = len(chosen) > 1 and archive_files.are_documents(chosen)
        return self._open_document if has_documents and not self._input.options.sample_by else self._open_rows

    @contextmanager
    def _opened(self, file: zipfile.ZipInfo, opener: Opener, input_file: InputFile) -> Iterator[Container]:
        with ExitStack() as stack:
            member = cast(BinaryIO, stack.enter_context(_Member(self._archive, file)))
            needs_seeking = NEEDS_SEEKING.match(member.read(8))
            member.seek(0)
            # Each step back in a compressed file would unpack it from its start.
            if needs_seeking:
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(member, copy)
                member = cast(BinaryIO, copy)
                member.seek(0)
            yield opener(member, replace(input_file, size_in_archive=file.file_size))


class _Member(io.BufferedIOBase):
    """A file in the archive, whose damage is a FileError wherever it is met."""

    def __init__(self, archive: zipfile.ZipFile, file: zipfile.ZipInfo) -> None:
        if file.flag_bits & 1:
            raise FileError("The file has a password. Pack it again without one.")
        # zipfile unpacks the other methods with no bound on its memory.
        if file.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FileError("The file is packed by an unusual method. Unpack it, or pack it again with Deflate.")
        with _unpacking():
            self._file = archive.open(file)

    def read(self, size: int | None = -1) -> bytes:
        with _unpacking():
            return self._file.read(-1 if size is None else size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with _unpacking():
            return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()


def _part_of(input_file: InputFile, start: float, share: float, weight: float) -> InputFile:
    return replace(input_file, progress=lambda done: input_file.progress(weight * (start + done * share)), share=share)


@contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, OverflowError, RuntimeError) as error:
        message = f"The zip archive or workbook is cut short or damaged ({quote(error, 100)}). Save it again."
        raise FileError(message) from None
