"""One of everything that a team can store. Add to it whenever Tuneyard stores something new."""

from tests.support.environments import ENVIRONMENT, goals
from tests.support.own_loop import Trainer
from tests.support.pictures import data_url, picture
from tests.support.processes import wait_for
from tests.support.rest import answer_rows, chat_rows, jsonl

SMALL = {"tuning": {"rank": 2, "target_modules": ["q_proj"]}}
SHEET = b"prompt,completion\nWhere is it?,shipping\nWhat does it cost?,\n"


def use(platform, receiver):
    """Returns what a later version needs to go on from there."""
    rest = platform.rest
    webhook = rest.call("POST", "webhooks", json={"url": receiver.url, "events": ["job.succeeded"]})
    chats = rest.upload(chat_rows())
    rest.settled(rest.call("POST", "datasets", files={"file": ("sheet.csv", SHEET)}))
    finished = _fine_tune_as_openai(platform)
    rest.succeeded(finished)
    grpo = {"group_size": 2, "max_completion_tokens": 2}
    rest.succeeded(rest.submit(rest.upload(answer_rows()), training={"max_steps": 2}, grpo=grpo, **SMALL))
    rest.exported(sources=[{"id": finished}], format="adapter")
    rest.call("PUT", "job-defaults", json={"max_hours": 12})
    _train_in_other_ways(rest)
    _use_a_result(platform, finished, chats)
    made = {"finished": finished, "webhook": webhook, "endpoint": "support", "pictures": _train_on_images(rest)}
    made |= {"paused": _pause_a_job(rest, chats)} | _park_a_run(platform)
    deliveries = f"webhooks/{webhook['id']}/deliveries"
    wait_for(lambda: all(item["status"] == "succeeded" for item in rest.all(deliveries)), "the deliveries")
    # Or a later version would post to whatever then has the receiver's port.
    rest.call("PATCH", f"webhooks/{webhook['id']}", json={"enabled": False})
    return made


def _fine_tune_as_openai(platform):
    http, url = platform.rest.http, f"{platform.url}/v1"
    file = http.post(f"{url}/files", files={"file": jsonl(chat_rows(20))}, data={"purpose": "fine-tune"}).json()
    request = {"model": "tiny", "training_file": file["id"], "metadata": {"purpose": "fixture"}, **SMALL}
    request |= {"hyperparameters": {"n_epochs": 2, "batch_size": 8}, "evaluation": {"fraction": 0.4, "steps": 2}}
    return http.post(f"{url}/fine_tuning/jobs", json=request).raise_for_status().json()["id"]


def _train_in_other_ways(rest):
    short = {"training": {"max_steps": 2, "batch_size": 2}, **SMALL}
    votes = [{"prompt": f"Ticket {number}", "completion": "billing", "label": number % 2 == 0} for number in range(8)]
    rest.succeeded(rest.submit(rest.upload(votes), method="kto", **short))
    grpo = {"group_size": 2, "max_completion_tokens": 2, "environment": ENVIRONMENT}
    rest.succeeded(rest.submit(rest.upload(goals(4)), method="grpo", grpo=grpo, **short))
    job = {"model": "tiny", "datasets": [rest.upload(chat_rows(60))["id"]], "evaluation": {"fraction": 0.4}, **short}
    _ended(rest, "sweeps", rest.call("POST", "sweeps", json={"job": job, "trials": 2}))


def _use_a_result(platform, job_id, dataset):
    rest, url = platform.rest, f"{platform.url}/v1"
    rest.call("POST", "endpoints", json={"name": "support", "model": job_id})
    asked = {"models": ["tiny", job_id], "dataset": dataset["id"], "max_tokens": 4, "include_trained": True}
    _ended(rest, "evaluations", rest.call("POST", "evaluations", json=asked))
    route, body = (
        "/v1/chat/completions",
        {"model": job_id, "messages": chat_rows(1)[0]["messages"][:1], "max_tokens": 4},
    )
    requests = jsonl([{"custom_id": "first", "method": "POST", "url": route, "body": body}])
    file = rest.call("POST", f"{url}/files", files={"file": requests}, data={"purpose": "batch"})
    asked = {"input_file_id": file["id"], "endpoint": route, "completion_window": "24h"}
    _ended(rest, f"{url}/batches", rest.call("POST", f"{url}/batches", json=asked), "completed")
    # Without a schema, a random model never ends its reply.
    teacher = {"dataset": dataset["id"], "model": job_id, "max_tokens": 32, "json_schema": {"enum": ["billing"]}}
    written = rest.settled(rest.call("POST", "datasets", json={"generate": teacher}))
    assert written["status"] == "ready", written


def _train_on_images(rest):
    def row(shade):
        shown = {"type": "image_url", "image_url": {"url": data_url(picture((shade, 0, 0)))}}
        question = {"role": "user", "content": [shown, {"type": "text", "text": "Dark?"}]}
        return {"messages": [question, {"role": "assistant", "content": "yes" if shade < 128 else "no"}]}

    dataset = rest.upload([row(shade) for shade in range(0, 256, 16)])
    training = {"max_steps": 2, "batch_size": 2, "image_size": 64}
    rest.succeeded(rest.submit(dataset, "seeing", training=training, evaluation={"fraction": 0.4}, **SMALL))
    return dataset["id"]


def _ended(rest, route, work, status="succeeded"):
    def read():
        found = rest.call("GET", f"{route}/{work['id']}")
        assert found["status"] != "failed", found
        return found["status"] == status

    wait_for(read, work["id"], 400)


def _pause_a_job(rest, dataset):
    job_id = rest.submit(dataset, training={"max_steps": 200, "batch_size": 2}, evaluation={"fraction": 0}, **SMALL)
    rest.wait(job_id, lambda job: job["step"] > 0)
    _pause(rest, job_id)
    wait_for(lambda: all(item["ended_at"] for item in rest.all(f"jobs/{job_id}/attempts")), "the pause's checkpoint")
    return job_id


def _park_a_run(platform):
    run = Trainer(platform)
    run.forward(10), run.step()
    loss = run.done(run.forward(20))["metrics"]["loss:sum"]
    _pause(platform.rest, run.id)
    wait_for(lambda: "Gave the GPU back" in platform.rest.log(run.id), "the run to be saved")
    return {"run": run.id, "run_loss": loss}


def _pause(rest, job_id):
    assert rest.call("POST", f"jobs/{job_id}/pause")["status"] == "paused"
