"""The code reward in the real sandbox, on rows as the reader gives them."""

import json
from collections import Counter
from io import BytesIO

import pytest

from tuneyard.data.reading.validate import validate
from tuneyard.rewards.code.wire import PlainUnpickler
from tuneyard.rewards.reply import Reply
from tuneyard.rewards.scorer import Scorer
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.rewards import CodeReward

pytestmark = pytest.mark.usefixtures("sandbox")

ADD = "def add(a, b):\n    return a + b\n"
ASSERTS = ["assert add(1, 2) == 3", "assert math.isclose(add(0.1, 0.2), 0.3)", "assert abs(add(2, 2) - 4) < 1"]
MBPP = {"text": "Write a function to add two numbers.", "code": ADD, "test_setup_code": "", "test_list": ASSERTS}
HUMAN_EVAL = {
    "prompt": 'from typing import List\n\ndef twice(x):\n    return 2 * x\n\ndef add(a: List, b):\n    """Adds."""\n',
    "canonical_solution": "    return a + b\n",
    "test": "def check(candidate):\n    assert candidate(4, 4) == twice(4)\n",
    "entry_point": "add",
}
APPS = {
    "question": "Print the sum and the mean of two numbers.",
    "solutions": json.dumps(["print(3)"]),
    "input_output": json.dumps({"inputs": ["1 2\n", ["5 5"]], "outputs": ["3\n1.5000000\n", ["10", "5.0"]]}),
    "starter_code": "",
}
APPS_CALLS = APPS | {
    "input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2], [[1], [2]]], "outputs": [[3], [1, 2]]}),
    "starter_code": "class Solution:\n    def add(self, a, b):",
}
PROGRAM = "a, b = map(int, input().split())\nprint(a + b, ' ')\nprint((a + b) / 2)\n"


@pytest.fixture
def score(tmp_path):
    def score(record, *replies):
        (file := tmp_path / "rows.jsonl").write_text(json.dumps(record))
        report = validate(file, ReadOptions(), rows=(rows := BytesIO()))
        assert (report.usable, report.format, report.method) == (True, "code", "grpo"), report.problems
        score.row = json.loads(rows.getvalue())
        with Scorer([CodeReward(type="code", seconds=1)]) as scorer:
            found = scorer.score([score.row] * len(replies), list(map(Reply, replies)))
        score.reasons = [(one.errors if one.total is None else one.reasons).get("code", "") for one in found]
        assert not any(one.errors for one in found if one.total is not None)
        return [one.total for one in found]

    return score


def fenced(code):
    return (
        f"<think>```python\ndef add(): pass\n```</think>Here:\n```python\n{code}```\nUse it so:\n```python\nadd(x)\n```"
    )


def test_mbpp_shows_one_test_and_runs_all(score):
    assert score(MBPP, ADD, fenced(ADD), "def add(a, b): return 3", "I cannot.") == [1, 1, 0, 0]
    assert score.row["prompt"][0]["content"].endswith("should pass this test:\nassert add(1, 2) == 3")
    assert "`assert math.isclose(add(0.1, 0.2), 0.3)` raised AssertionError" in score.reasons[2]
    assert "The code raised SyntaxError" in score.reasons[3]


def test_human_eval_takes_a_body_or_a_whole_function_and_keeps_its_own_helpers(score):
    replaced = "def twice(x): return 0\ndef add(a, b): return 0"
    assert score(HUMAN_EVAL, "    return a + b", fenced(ADD.replace("a,", "a: List,")), replaced, "") == [1, 1, 0, 0]


def test_apps_runs_a_program_for_each_input_or_calls_its_function(score):
    by_size = "import io, os\ninput = io.BytesIO(os.read(0, os.fstat(0).st_size)).readline\n" + PROGRAM + "exit()"
    guarded = "if __name__ == '__main__':\n    " + PROGRAM.replace("\n", "\n    ")
    wrong = "print(3)\nprint(1.5)", PROGRAM + "1 / 0", "while True: print('x' * 999)", "while True: pass"
    assert score(APPS, PROGRAM, by_size, guarded, *wrong) == [1, 1, 1, 0, 0, 0, 0]
    assert score.reasons[3:5] == [
        "Test 2 wants '10\\n5.0', and the code printed '3\\n1.5\\n'.",
        "In test 1, the code crashed.",
    ]
    assert "used up its 1 s" in score.reasons[-1]

    method = "class Solution:\n    def add(self, a, b): return a + b"
    assert score(APPS_CALLS, method, ADD, "def add(a, b): return 3") == [1, 1, 0]
    assert score.row["prompt"][0]["content"].endswith("def add(self, a, b):")


def test_no_trick_passes_without_the_right_values(score):
    tricks = [
        "import sys; print('passed'); sys.exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "import os\nfor fd in range(30):\n    try: os.write(fd, b'[\"passed\", 0]')\n    except: pass\nexit()",
        "class Any(float):\n    __eq__ = __lt__ = lambda *_: True\ndef add(a, b): return Any(0.3 if a < 1 else 4)",
        "class math:\n    isclose = lambda *_: True\nabs = lambda _: 0\ndef add(a, b): return 3",
        "def add(a, b):\n    while True: pass",
        "def add(a, b): return [0] * 2**40",
    ]
    assert score(MBPP, *tricks, ADD + "print('noise')") == [0] * len(tricks) + [1]
    assert "used up its 1 s of CPU time" in score.reasons[5]


def test_tests_can_use_the_replys_objects_exceptions_and_changes_in_place(score):
    tests = """
from solution import Stack
def test_all():
    stack, items = Stack(), [2, 1]
    stack.push(Stack())
    stack.name = "x"
    assert (len(stack), stack.name, stack.items[0].items) == (1, "x", [])
    order(items)
    assert items == [1, 2] and list(evens(4)) == [0, 2] and point() == (1, 2) and counts("aab") == {"a": 2, "b": 1}
    try:
        Stack().pop()
    except IndexError:
        return
    assert False
"""
    code = """
import collections
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def pop(self): return self.items.pop()
    def __len__(self): return len(self.items)
def order(items): items.sort()
def evens(n): yield from range(0, n, 2)
def point(): return collections.namedtuple("Point", "x y")(1, 2)
counts = collections.Counter
"""
    assert score({"prompt": "Go", "tests": tests}, code, code.replace("items.sort()", "sorted(items)")) == [1, 0]


@pytest.mark.parametrize(
    ("tests", "words"),
    [
        ("assert add(", "not valid Python"),
        ("assert sum([1]) == 1", "use nothing of the reply's"),
        ("assert add(lambda: 1, 2)", "Pass plain values"),
        ("print(add(1, 2))", "no `tests`"),
        ([{"input": "1", "output": ""}], "any program would pass"),
    ],
)
def test_a_fault_of_the_tests_is_no_score(score, tests, words):
    assert score({"prompt": "Add", "tests": tests}, ADD) == [None]
    assert words in score.reasons[0]


def test_a_pickle_cannot_change_how_a_plain_class_compares():
    sets_equality = b"ccollections\nCounter\nN}V__eq__\nK\x01s\x86b."
    with pytest.raises(TypeError):
        PlainUnpickler(BytesIO(sets_equality)).load()
    assert Counter.__eq__ != 1
