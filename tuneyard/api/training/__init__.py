"""The training API, as the `hpcai` and `tinker` clients speak it. It only translates; `jobs` does the work."""
