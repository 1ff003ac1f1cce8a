"""The requests that /api/docs starts from. Left alone, it would make up values from each field's pattern.

A word in capitals stands for something of the caller's own. All the rest runs as it is.
"""

from typing import Any

_MODEL = "SmolLM2-135M-Instruct"
_ENVIRONMENT = '''class Counter:
    def reset(self, goal, **row):
        self.left = goal

    def add(self, amount: int) -> str:
        """Adds to the count.

        Args:
            amount: How much.
        """
        self.left -= amount
        return "Added."

    def get_reward(self):
        return self.left == 0
'''
_JOB = {"model": _MODEL, "method": "sft", "datasets": ["gsm8k"], "training": {"max_steps": 10}}

# By operation id.
JSON_BODIES: dict[str, dict[str, Any]] = {
    "create_dataset": {"hub": "gsm8k"},
    "estimate_dataset": {"generate": {"dataset": "DATASET_ID", "model": _MODEL}},
    "resume_dataset": {"min_score": 0.5},
    "update_dataset": {"skip_bad_rows": True},
    "copy_dataset": {"storage": "STORAGE_ID"},
    "preview_dataset": {"method": "sft"},
    "create_job": _JOB,
    "preflight_job": _JOB | {"datasets": ["DATASET_ID"]},
    "set_job_defaults": {"max_hours": 12},
    "create_sweep": {"job": _JOB, "trials": 3, "search": {"training.learning_rate": [3e-4, 1e-3, 3e-3]}},
    "create_evaluation": {"models": [_MODEL, "JOB_ID"], "dataset": "DATASET_ID"},
    "create_export": {"sources": [{"id": "JOB_ID"}], "format": "merged"},
    "create_endpoint": {"name": "support", "model": "JOB_ID"},
    "update_endpoint": {"model": "JOB_ID"},
    "roll_back_endpoint": {"from_version": 2},
    "test_environment": {
        "environment": {"source": _ENVIRONMENT},
        "row": {"prompt": "Count to 3.", "goal": 3},
        "calls": [{"name": "add", "arguments": {"amount": 3}}],
    },
    "test_reward": {"reward": {"type": "math"}, "row": {"prompt": "6 × 7?", "answer": "42"}, "completion": "It is 42."},
    "create_storage": {"name": "experiments", "region": "local"},
    "replace_storage_keys": {"access_key_id": "ACCESS_KEY_ID", "secret_access_key": "SECRET_ACCESS_KEY"},
    "start_upload": {"name": "rows.jsonl", "size": 1024},
    "complete_upload": {"skip_bad_rows": False},
    "create_webhook": {"url": "https://receiver.example/hook", "events": ["job.succeeded", "job.failed"]},
    "update_notifications": {"events": ["job.succeeded", "job.failed"]},
    "update_webhook": {"name": "Alerts"},
}
# By name, for a query's parameters that are required.
PARAMETERS: dict[str, Any] = {"model": _MODEL, "id": ["JOB_ID"]}
# For a text with a pattern, in a reply or a model: the first that fits.
TEXTS = ["string", "owner/name", "https://example.com", "0" * 64]
