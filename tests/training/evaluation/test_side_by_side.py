"""An evaluation's program on tiny models, against plain transformers and PEFT."""

import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.data.evaluation.selections import candidate, selected
from tests.training.jobs import ON_CPU, Job, chat
from tuneyard.data.evaluation.questions import AnswerKey, Question
from tuneyard.data.generation import Generated
from tuneyard.spec.events import CheckpointSaved, Compared, EvaluatedRows
from tuneyard.spec.generation import REPLIES, Answerer, EvaluationTask
from tuneyard.spec.job import Tuning
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.evaluation import side_by_side
from tuneyard.training.evaluation.verdict import against_the_stronger
from tuneyard.training.generation import base_model
from tuneyard.training.generation import task as generation

pytestmark = pytest.mark.slow

ROWS = [chat(f"{number} {'xz'[number % 2] * number}", ["red", "blue"][number % 2]) for number in range(12)]
LETTER = [{"type": "regex", "name": "letter", "pattern": "^[a-zA-Z]"}]
SHAPES = {"wide": (4, ["q_proj", "v_proj", "down_proj"]), "narrow": (2, ["o_proj"])}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_model):
    return write_adapters(tmp_path_factory.mktemp("adapters"), tiny_model)


def write_adapters(root, model):
    for name, (rank, layers) in SHAPES.items():
        torch.manual_seed(rank)
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers, init_lora_weights=False)
        get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(root / name)
    return root


def answerer(place, adapter=None, system_prompt=None):
    rank, layers = SHAPES.get(adapter, (1, None))
    tuning = adapter and Tuning(rank=rank, alpha=2 * rank, target_modules=layers)
    return Answerer(place=place, name="M", adapter=adapter, tuning=tuning, system_prompt=system_prompt, max_tokens=9)


class Evaluation(Job):
    @classmethod
    def of(cls, root, model, adapters, answerers, *, count=None, rows=ROWS, engine=None, **settings):
        shutil.copytree(adapters, root, dirs_exist_ok=True)
        found = selected(root, rows, [candidate(model)], **settings)
        (root / "prompts").write_text("".join(f"{prompt.model_dump_json()}\n" for prompt in found.prompts))
        (root / "key").write_text(AnswerKey(task=found.task, questions=found.questions).model_dump_json())
        files = {"model_path": model, "prompts": "prompts", "answer_key": "key", "cpu": ON_CPU, "engine": engine}
        task = EvaluationTask(answerers=answerers, model_count=count or len(answerers), **files)
        WorkFolder(root).task.write_text(task.model_dump_json())
        return cls(WorkFolder(root))

    @property
    def task(self):
        return EvaluationTask.model_validate_json(self.folder.task.read_bytes())

    def outcome(self):
        assert (ended := self.run()).outcome == "succeeded", ended.failure.traceback
        [compared] = self.events(Compared)
        return compared.findings, [row for event in self.events(EvaluatedRows) for row in event.rows]


def plain(model, adapter=None):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    return PeftModel.from_pretrained(loaded, adapter) if adapter else loaded


def plain_replies(folder, model, front=()):
    tokenizer, replies = AutoTokenizer.from_pretrained(folder), []
    for row in ROWS:
        messages = [*front, row["messages"][0]]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, do_sample=False, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
        replies.append(tokenizer.decode(reply, skip_special_tokens=True))
    return replies


def test_each_model_replies_as_in_peft_from_one_load_of_the_base(tmp_path, tiny_model, adapters, monkeypatch):
    loads, read_model = [], base_model.read_model
    monkeypatch.setattr(base_model, "read_model", lambda *args, **more: loads.append(1) or read_model(*args, **more))
    answerers = [answerer(0, "wide"), answerer(1), answerer(2, "narrow"), answerer(3, system_prompt="Be brief.")]

    findings, rows = Evaluation.of(tmp_path, tiny_model, adapters, answerers, metrics=LETTER).outcome()

    models = [plain(tiny_model, adapters / "wide"), plain(tiny_model), plain(tiny_model, adapters / "narrow")]
    expected = [plain_replies(tiny_model, model) for model in models]
    expected.append(plain_replies(tiny_model, models[1], [{"role": "system", "content": "Be brief."}]))
    assert len(set(map(tuple, expected))) == 4
    assert [[row.replies[place].text for row in rows] for place in range(4)] == expected
    shares = [np.mean([text[:1].isalpha() and text[0].isascii() for text in one]) for one in expected]
    assert [model.scores for model in findings.models] == [{"letter": share} for share in shares]
    assert [one.change for one in findings.differences[:3]] == pytest.approx([one - shares[0] for one in shares[1:]])
    assert (len(findings.differences), len(loads)) == (6, 1)


def test_a_schema_holds_every_models_replies(tmp_path, tiny_model, adapters):
    evaluation = Evaluation.of(tmp_path, tiny_model, adapters, [answerer(0), answerer(1, "wide")])

    _, rows = evaluation.change(json_schema='{"enum": ["red", "blue"]}').outcome()

    # Some run out of tokens.
    texts = {reply.text.strip() for row in rows for reply in row.replies}
    assert {text for text in texts if '"red"'.startswith(text) or '"blue"'.startswith(text)} == texts > {'"red"'}


def test_free_text_gets_the_loss_that_transformers_gives(tmp_path, tiny_model, adapters):
    answerers = [answerer(0), answerer(1, "wide")]

    findings, rows = Evaluation.of(tmp_path, tiny_model, adapters, answerers, metrics=[]).outcome()

    tokenizer, model, losses, sizes = (
        AutoTokenizer.from_pretrained(tiny_model),
        plain(tiny_model, adapters / "wide"),
        [],
        [],
    )
    for user, assistant in (row["messages"] for row in ROWS):
        prompt = tokenizer.apply_chat_template([user], add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(assistant["content"]), tokenizer.eos_token_id]
        losses.append(
            model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.item()
        )
        sizes.append(len(reply))
    assert (findings.kind, findings.metric) == (None, "loss")
    assert [row.replies[1].score for row in rows] == pytest.approx(losses, rel=1e-4)
    assert findings.models[1].scores == {"loss": pytest.approx(np.average(losses, weights=sizes), rel=1e-4)}


def test_models_that_split_a_text_differently_are_compared_by_the_character():
    questions = [Question(line=n, prompt="", reference=None, row={}, group=n, characters=10) for n in range(12)]
    coarse, fine = (
        [Generated(model=0, prompt=n, loss=loss + n % 2, loss_tokens=tokens) for n in range(12)]
        for loss, tokens in [(20, 2), (30, 10)]
    )

    findings, _ = side_by_side._by_loss(questions, [coarse, fine])

    assert findings.models[1].scores["loss"] < findings.models[0].scores["loss"]
    assert (findings.metric, findings.differences[0].verdict) == ("loss_per_character", "worse")


def test_a_stopped_evaluation_goes_on_from_its_chunks_to_the_same_rows(tmp_path, tiny_model, adapters, monkeypatch):
    answerers, asked, replies = [answerer(0), answerer(1, "wide")], [], base_model.BaseModel.replies
    whole = Evaluation.of(tmp_path / "whole", tiny_model, adapters, answerers).outcome()
    evaluation = Evaluation.of(tmp_path / "parts", tiny_model, adapters, answerers)

    def stopping_in_the_fifth_chunk(self, model, prompts, *rest):
        asked.append(len(prompts))
        if len(asked) == 5:
            evaluation.folder.stop_request.touch()
        return replies(self, model, prompts, *rest)

    monkeypatch.setattr(generation, "ROWS_AT_A_TIME", 4)
    monkeypatch.setattr(base_model.BaseModel, "replies", stopping_in_the_fifth_chunk)
    assert evaluation.run().outcome == "stopped"
    saved = [f"checkpoints/checkpoint-{one.step}/{REPLIES}" for one in evaluation.events(CheckpointSaved)]
    assert sum(len((evaluation.folder.root / name).read_bytes().splitlines()) for name in saved) == 16
    evaluation.folder.events.unlink()
    evaluation.folder.stop_request.unlink()

    # The first chunk twice, as when an attempt was lost between two commits.
    assert evaluation.change(saved=[saved[0], *saved]).outcome() == whole
    assert asked[5:] == [4, 4]


def test_only_the_last_base_models_task_scores(tmp_path, tiny_model, adapters):
    first = Evaluation.of(tmp_path / "first", tiny_model, adapters, [answerer(1, "wide")], count=2)
    assert (first.run().outcome, first.events(Compared)) == ("succeeded", [])
    last = Evaluation.of(tmp_path / "last", tiny_model, adapters, [answerer(0)], count=2)

    findings, rows = last.change(saved=[str(first.folder.result / REPLIES)]).outcome()

    assert [row.replies[1].text for row in rows] == plain_replies(tiny_model, plain(tiny_model, adapters / "wide"))
    assert (findings.kind, list(findings.models[0].scores)) == ("labels", ["accuracy", "macro_f1"])


@pytest.mark.parametrize(
    ("settings", "code"),
    [({"metrics": [{"type": "regex", "pattern": "("}]}, "invalid_reward"), ({"engine": "vllm"}, "vllm_unusable")],
)
def test_what_cannot_run_here_fails_before_the_first_reply(tmp_path, tiny_model, adapters, settings, code, monkeypatch):
    monkeypatch.setattr("tuneyard.training.sampling.vllm_choice.find_spec", lambda name: None)
    evaluation = Evaluation.of(tmp_path, tiny_model, adapters, [answerer(0)], **settings)

    assert (evaluation.run().failure.code, evaluation.events(CheckpointSaved)) == (code, [])


def test_of_six_equal_models_some_pair_is_called_different_in_at_most_one_evaluation_of_twenty():
    random, rows, mistakes = np.random.default_rng(0), np.arange(100), 0
    for _ in range(200):
        scores = (random.random((6, 100)) < 0.6).astype(float)

        def compare(first, second, tail, scores=scores):
            return against_the_stronger([scores[first]], scores[second], rows, tail)

        mistakes += any(one.verdict != "no_clear_change" for one in side_by_side.differences(6, compare, "reward"))

    assert mistakes <= 10
