"""Programming problems that come with tests, and with no reply to learn."""

from tuneyard.data.shapes.column_names import plain
from tuneyard.data.shapes.sources import Column, Source, Template

_PROMPTS = ("prompt", "question", "problem", "instruction", "text")


def parts_of_a_problem(keys: list[str]) -> dict[str, Source]:
    """Nothing for other rows."""
    named = {plain(key): key for key in keys}
    prompts = [name for name in _PROMPTS if name in named]
    if len(prompts) != 1:
        return {}
    if "test_list" in named:
        # MBPP's text does not name the function.
        return {"prompt": Template("prompt", f"{{{prompts[0]}}}\n\nYour code should pass this test:\n{{test_list.0}}")}
    if "input_output" in named or named.keys() >= {"test", "entry_point"}:
        starter = {"input": Column(named["starter_code"])} if "starter_code" in named else {}
        return {"prompt": Column(named[prompts[0]]), **starter}
    return {}
