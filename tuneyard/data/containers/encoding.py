"""Which encoding a text file is in."""

import codecs
import re

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]

# What spreadsheets and editors really save, commonest first. Rare code pages would only win by accident.
_LEGACY = [
    *("cp1252", "gb18030", "cp1251", "cp932", "cp949", "cp950", "cp1250", "cp1254", "cp1253", "cp1255", "cp1256"),
    *("cp1257", "cp874", "euc_jp", "koi8_r", "iso8859_2", "mac_roman", "cp850", "cp866"),
]
_EVIDENCE_BYTES = 32_768
_AROUND_NON_ASCII = re.compile(rb"[\x80-\xff](?:[^\r\n\x80-\xff]{0,40}[\x80-\xff]){0,2000}[^\r\n\x80-\xff]{0,20}")

# Statistics need more text than a file with one `café` has, so Latin alphabets are told by their letters.
_LATIN = {
    "cp1252": ["àâæçéèêëîïôœùûü", "äöüßé", "áéíñóúü", "áàâãçéêíóôõúü", "àèéìòóù", "åäöæøé", "áéíóúýþæöð"],
    "cp1250": ["ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áäčďéíĺľňóôŕšťúýž", "áéíóöőúüű", "ăâîşţ", "čćđšž"],
    "cp1254": ["çğıİöşüâî"],
}
_SIGNS = set("‘’“”„‚–—…€£¥¢©®™°±×÷µ§•·«»‹›†‡‰¶´¬\xa0\xad")
_SIGNS_OUTSIDE_WORDS = set("¿¡¹²³¼½¾ºª")
_LONG_RUN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{5}")
# Quotes, dashes and no-break spaces, which the three Latin code pages share, and which do come in runs.
_PUNCTUATION = re.compile(rb"[\x85\x91-\x97\xa0\xab\xbb]")
_APART_FROM_WORDS = re.compile(r"(?<![^\W\d_])[^\W\d_a-zA-Z]{2,}(?![^\W\d_])")
# Half of a UTF-8 character reads as one of these capitals, which are no word on their own.
_LONE_CAPITAL = re.compile(r"(?<![^\W\d_])[ÂÃĂ](?![^\W\d_])")
_CYRILLIC_WORD = re.compile("[А-ЯЁ]?[а-яё]+|[А-ЯЁ]")
_LITTLE_EVIDENCE = 24
_LETTERS_OF_A_LANGUAGE = 5


def marked_encoding(start: bytes) -> tuple[str | None, int]:
    """The encoding that a byte-order mark names, and the mark's length."""
    return next(((name, len(mark)) for mark, name in _MARKS if start.startswith(mark)), (None, 0))


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32 with no mark, told by the zero bytes that go with each ASCII character."""
    start = start[:4096]
    zeros = [start[offset::4].count(0) / max(1, len(start[offset::4])) for offset in range(4)]
    if zeros[2] > 0.9 and zeros[3] > 0.9 and zeros[0] < 0.2:
        return "utf-32-le"
    if zeros[0] > 0.9 and zeros[1] > 0.9 and zeros[3] < 0.2:
        return "utf-32-be"
    even, odd = (zeros[0] + zeros[2]) / 2, (zeros[1] + zeros[3]) / 2
    if max(even, odd) > (0.03 if 0 in start[:2] else 0.3) and min(even, odd) < max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def is_mostly_utf8(data: bytes) -> bool:
    """A few damaged rows in a UTF-8 file must not turn all its good ones into nonsense."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError:
        stretches = [match[0] for match in _AROUND_NON_ASCII.finditer(data)]
        good = sum("\ufffd" not in stretch.decode(errors="replace") for stretch in stretches)
        return good * 3 >= len(stretches)
    return True


def legacy_encoding(data: bytes) -> str | None:
    """The likeliest encoding of text that is not UTF-8, if any is likely."""
    from charset_normalizer import from_bytes

    # JSON's keys and punctuation would drown the few words that tell encodings apart.
    evidence = bytearray()
    for match in _AROUND_NON_ASCII.finditer(data):
        before = re.split(rb"[\r\n\x80-\xff]", data[max(0, match.start() - 20) : match.start()])[-1]
        if len(evidence) > _EVIDENCE_BYTES or (evidence and match.end() == len(data)):
            break
        evidence += before + match[0] + b"\n"
    for name in _LATIN:
        if _reads_as_one_language(bytes(evidence), name):
            return name
    variety = len({byte for byte in evidence if byte > 127})
    # A stray byte or two is damage, which any code page would turn into nonsense.
    if variety < 4:
        return None
    if variety < _LITTLE_EVIDENCE and _reads_as_russian(bytes(evidence)):
        return "cp1251"
    for guess in from_bytes(bytes(evidence), cp_isolation=_LEGACY, preemptive_behaviour=False):
        name = min(guess.could_be_from_charset, key=_LEGACY.index)
        # These had their chance above, by their letters. Statistics can overrule that only on more text.
        if name in _LATIN and variety < _LITTLE_EVIDENCE / 2:
            continue
        # Chinese read as Korean is full of Chinese characters, which Korean text hardly uses.
        chinese, korean = (len(re.findall(letters, str(guess))) for letters in ("[\u4e00-\u9fff]", "[가-힣]"))
        if name != "cp949" or chinese * 10 <= korean:
            return name
    return None


def _reads_as_russian(data: bytes) -> bool:
    words = [word for word in re.findall(r"[^\W\d_]+", data.decode("cp1251", "replace")) if not word.isascii()]
    vowels = sum(letter in "аеиоуыэюя" for word in words for letter in word.lower())
    return all(map(_CYRILLIC_WORD.fullmatch, words)) and 0.3 < vowels / max(1, sum(map(len, words))) < 0.6


def _reads_as_one_language(data: bytes, encoding: str) -> bool:
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        return False
    if _LONG_RUN.search(_PUNCTUATION.sub(b" ", data)) or _LONE_CAPITAL.search(text) or _APART_FROM_WORDS.search(text):
        return False
    letters = []
    for match in re.finditer(r"[^\x00-\x7f]", text):
        inside = text[match.start() - 1 : match.start()].isalpha() and text[match.end() : match.end() + 1].isalpha()
        if match[0] not in _SIGNS and (inside or match[0] not in _SIGNS_OUTSIDE_WORDS):
            letters.append(match[0])
    alphabets = [alphabet + alphabet.upper() for alphabet in _LATIN[encoding]]
    if any(all(letter in alphabet for letter in letters) for alphabet in alphabets):
        return True
    # English borrows a word from every western language, but has few accents in all.
    if encoding != "cp1252":
        return False
    western = set("".join(alphabets[:-1]))
    # `crêpe` and `jalapeño` also spell Polish letters, but a text in such a language soon uses more of them.
    if western.issuperset(letters) and len({letter.lower() for letter in letters}) < _LETTERS_OF_A_LANGUAGE:
        return True
    foreign = any(_reads_as_one_language(data, other) for other in _LATIN if other != encoding)
    return not foreign and western.union("šžŠŽ").issuperset(letters)
