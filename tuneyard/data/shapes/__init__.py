"""Records into canonical rows: finding the parts of a row, and putting them in one form."""
