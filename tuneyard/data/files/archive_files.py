"""Which of a zip archive's files hold the rows."""

import re
from fnmatch import fnmatchcase
from zipfile import ZipInfo

from tuneyard.data.reading.problems import FileError, ProblemLog, quote, quote_all
from tuneyard.spec.dataset import ReadOptions


def _named(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|/)(?:{pattern})$", re.IGNORECASE)


IMAGE_NAME = re.compile(r"\.(?:png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|hei[cf])\Z", re.IGNORECASE)
_LIST_OF_LABELS = _named(r"(?:labels|classes|class_names|categories)\.txt")
_MADE_BY_TOOLS = _named(r"(?:__MACOSX/|\.(?!\.?/)).*|~\$[^/]*|Thumbs\.db|desktop\.ini")
_BESIDE_THE_DATA = _named(
    r"(?:licen[sc]e|copying|notice|citation)(?:-(?:MIT|APACHE))?(?:\.(?:txt|md|rst|cff|bib))?"
    r"|(?:dataset[_-](?:infos?|dict|metadata)|state)\.json|cache-\w+\.arrow|[^/]*\.(?:svg|ico)"
)
_README = _named(r"read_?me(?:[._-][a-z]{2})?(?:\.(?:txt|md|rst))?")
_DOCUMENT = _named(r"[^/]*\.(?:txt|text|md|markdown|mdx|rst)")
_ROWS = _named(r"[^/]*\.(?:jsonl?|ndjson|csv|tsv|parquet|arrow|feather|xlsx|gz)")
_SHARD_NUMBER = re.compile(r"\d+-of-\d+|(?<=part-)\d+")


def listed(entries: list[ZipInfo]) -> list[ZipInfo]:
    """What a person would see in the archive, in the order of the names."""
    files = [entry for entry in entries if not (entry.filename[-1:] in "/" or _MADE_BY_TOOLS.search(entry.filename))]
    return sorted(files, key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(12), entry.filename))


def are_documents(files: list[ZipInfo]) -> bool:
    return all(_DOCUMENT.search(file.filename) for file in files)


def is_image(file: ZipInfo) -> bool:
    return bool(IMAGE_NAME.search(file.filename))


def choose(files: list[ZipInfo], options: ReadOptions, log: ProblemLog) -> list[ZipInfo]:
    if not files:
        raise FileError("The zip archive is empty. Add the data file to it.")
    candidates = _without_extras(files)
    if options.files:
        chosen = _matching(options.files, files, candidates)
    elif is_image(candidates[0]) or options.sample_by or are_documents(candidates):
        chosen = candidates
        captions = {IMAGE_NAME.sub(".txt", file.filename) for file in files if is_image(file)}
        if not options.sample_by and 2 * sum(file.filename in captions for file in chosen) > len(chosen) > 1:
            raise FileError(
                "Each text file of the zip archive goes with an image. To learn them as its replies, put them into a "
                "CSV with the columns image and caption. To learn only the texts, set `sample_by` to document."
            )
    else:
        chosen = [file for file in candidates if _ROWS.search(file.filename) or _DOCUMENT.search(file.filename)]
        chosen = chosen if any(_ROWS.search(file.filename) for file in chosen) else candidates
        if len({_SHARD_NUMBER.sub("", file.filename) for file in chosen}) > 1:
            raise _which_of(chosen)
    taken = set(chosen)
    if others := [file.filename for file in files if file not in taken and not is_image(file)]:
        log.about_file("notice", f"Files of the zip archive that were not read: {quote_all(others)}.")
    return chosen


def _without_extras(files: list[ZipInfo]) -> list[ZipInfo]:
    images = list(filter(is_image, files))
    kept = [file for file in files if not (is_image(file) or _BESIDE_THE_DATA.search(file.filename))]
    rest = [file for file in kept if not _README.search(file.filename)]
    is_sorted = len({file.filename.replace("\\", "/").rpartition("/")[0] for file in images}) > 1
    if images[1:] and all(is_sorted and _LIST_OF_LABELS.search(file.filename) for file in rest):
        return images
    kept = kept or images or files
    # Among documents, a README is one more.
    is_one_more = are_documents(rest) and (len(rest) != 1 or rest[0].filename.endswith(".md"))
    return kept if is_one_more and are_documents(kept) else rest or kept


def _matching(wanted: str, files: list[ZipInfo], candidates: list[ZipInfo]) -> list[ZipInfo]:
    patterns = [f"{folder}{wanted.rstrip('/')}{inside}" for folder in ("", "*/") for inside in ("", "/*")]
    found = [file for file in files if file.filename == wanted]
    found = found or [file for file in candidates if any(fnmatchcase(file.filename, one) for one in patterns)]
    if not found:
        known = quote_all(file.filename for file in candidates)
        raise FileError(f"No file of the zip archive matches {quote(wanted)}. Set `files` to one of {known}.")
    return found


def _which_of(files: list[ZipInfo]) -> FileError:
    kinds = list(dict.fromkeys(_SHARD_NUMBER.sub("*", file.filename) for file in files))
    example = next((name for name in kinds if "train" in name.lower()), kinds[0])
    if documents := [file.filename for file in files if _DOCUMENT.search(file.filename)][1:]:
        example = f"*.{documents[0].rpartition('.')[2]}"
    return FileError(
        f"The zip archive holds several files: {quote_all(kinds)}. Set `files` to the name or the pattern of those "
        f"to read, such as {quote(example, 100)}, or to '*' for all of them."
    )
