"""The training API as a user's own loop would call it, with plain httpx."""

import httpx

from tests.support.processes import wait_for


class Trainer:
    """A run, in the training API's JSON."""

    def __init__(self, platform, run_id=None):
        self.rest = platform.rest
        self.http = httpx.Client(
            base_url=f"{platform.url}/finetunesdk/api/v1", headers=self.rest.http.headers, timeout=60, trust_env=False
        )
        if run_id is None:
            self.post("create_model", base_model="tiny", lora_config={"rank": 4, "seed": 1})
        self.id = run_id or self.rest.call("GET", "jobs")["results"][0]["id"]

    def post(self, route, **body):
        response = self.http.post(route, json=body)
        assert response.is_success, response.text
        return response.json()

    def call(self, route, **body):
        return self.post(route, model_id=self.id, **body)["request_id"]

    def result(self, request_id):
        def read():
            response = self.http.post("retrieve_future", json={"request_id": request_id}, timeout=400)
            return response.status_code != 408 and response.json().get("type") != "try_again" and [response.json()]

        return wait_for(read, "a result", 400)[0]

    def done(self, request_id):
        result = self.result(request_id)
        assert "error" not in result, result
        return result

    def forward(self, first, count=1):
        inputs = {"target_tokens": {"data": list(range(first + 1, first + 9))}, "weights": {"data": [1.0] * 8}}
        datum = {"model_input": {"chunks": [{"tokens": list(range(first, first + 8))}]}, "loss_fn_inputs": inputs}
        batch = {"data": [datum] * count, "loss_fn": "cross_entropy"}
        return self.call("forward_backward", forward_backward_input=batch)

    def step(self):
        return self.call("optim_step", adam_params={"learning_rate": 0.01})

    def state_hashes(self):
        self.done(self.call("save_weights", path="final"))
        [saved] = [item for item in self.rest.all(f"jobs/{self.id}/checkpoints") if item["name"] == "final"]
        return {file["name"]: file["sha256"] for file in saved["files"] if file["name"].endswith(".safetensors")}

    def wait(self, status):
        return self.rest.wait(self.id, lambda job: job["status"] == status)
