from tests.training.jobs import Job
from tuneyard.training.rollout_scoring import score_replies

TOOLS = [{"type": "function", "function": {"name": "go", "description": "Goes", "parameters": {"type": "object"}}}]


def test_rewards_see_the_calls_that_a_reply_makes_in_the_models_own_way(tmp_path, tiny_model):
    rows = [{"prompt": [{"role": "user", "content": "Where?"}], "answer": "go", "tools": TOOLS}] * 4
    reward = {"type": "exact_match", "input": "{{ sample.output_tools[0].function.name }}"}
    session = Job.create(tmp_path, tiny_model, rows, method="grpo", grpo={"rewards": [reward]}).session()
    replies = [f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call><|im_end|>' for name in ("go", "no")]

    tokens = [session.renderer.tokenizer.encode(reply) for reply in [*replies, "go<|im_end|>"]]

    assert [reply.reward for reply in score_replies(session, [session.split.train[0]] * 3, tokens)] == [1, 0, 0]
