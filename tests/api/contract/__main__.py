"""`python -m tests.api.contract`: write the API's present schema to docs/openapi.json."""

import argparse
import os
import sys

import django


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.api.contract", description=__doc__)
    parser.add_argument("--force", action="store_true", help="even if that breaks clients")
    force = parser.parse_args().force
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.support.settings"
    django.setup()
    from tests.api.contract.schema import SNAPSHOT, current_schema, refresh

    if found := refresh(SNAPSHOT, current_schema(), force):
        print("These changes break clients:", *found, sep="\n  ")
    if found and not force:
        sys.exit("Nothing was written. Undo them, or add --force (FORCE=1 for make) and say so in the release notes.")
    print(f"Wrote {SNAPSHOT}")


main()
