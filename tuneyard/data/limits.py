"""How much the readers take. Past a limit they refuse at once, in bounded memory."""

MAX_FILE_BYTES = 8 * 2**30
MAX_ROW_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_COLUMNS = 2000

# A compressed file may expand to MAX_FILE_BYTES, and past SMALL_EXPANSION_BYTES to this many times its own size.
MAX_EXPANSION_RATIO = 200
SMALL_EXPANSION_BYTES = 64 * 2**20

# A workbook's text and styles are held in memory while its sheet is read.
MAX_WORKBOOK_BYTES = 2**30
MAX_WORKBOOK_TEXT_BYTES = 128 * 2**20

# Duplicates are looked for among this many distinct rows, at 8 bytes and some slack each.
MAX_REMEMBERED_ROWS = 6_000_000
