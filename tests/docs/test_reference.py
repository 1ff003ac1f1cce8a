import re

import pytest

from scripts.reference_tables import TABLES, with_tables
from tests.docs.pages import PAGES, ROOT, source_texts

MANUAL = "\n".join(page.read_text() for page in PAGES if page.parent == ROOT / "docs")
VARIABLE = re.compile(r"\bTUNEYARD_[A-Z0-9_]*[A-Z]\b")
# Tuneyard's processes set these for each other.
INTERNAL_VARIABLES = {
    "TUNEYARD_CHILD",
    "TUNEYARD_EMBEDDED",
    "TUNEYARD_OFFLINE_RUNS",
    "TUNEYARD_OWN_FOLDERS",
    "TUNEYARD_SUPERVISED",
}


@pytest.mark.parametrize("name", TABLES)
def test_a_generated_table_is_the_one_that_the_code_gives(name):
    [page] = [page.read_text() for page in PAGES if f"<!-- generated: {name} -->\n" in page.read_text()]

    assert page == with_tables(page), "Run: python scripts/reference_tables.py"


def test_the_manual_names_the_variables_that_the_code_reads():
    texts = [*source_texts("tuneyard"), (ROOT / "docker-compose.yml").read_text()]
    read = {name for text in texts for name in VARIABLE.findall(text)}

    assert set(VARIABLE.findall(MANUAL)) == read - INTERNAL_VARIABLES
