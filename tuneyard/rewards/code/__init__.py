"""The `code` reward: running a reply's Python against the row's tests."""
