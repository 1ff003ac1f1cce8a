"""What the API says of everything that a team has, and whether a later version still says it."""

_LISTS = ["storages", "datasets", "jobs", "exports", "webhooks", "audit", "sweeps", "evaluations", "endpoints"]
_PARTS = {
    "jobs": ["attempts", "metrics", "scores", "rollouts", "events", "checkpoints", "predictions"],
    "exports": ["events", "artifacts"],
    "evaluations": ["events", "rows"],
    "webhooks": ["deliveries"],
}
# Signed anew for each answer, or worded anew from stored facts.
_PASSING = {"url", "waiting_reason", "explanation"}


def read_all(platform):
    answers = {route: platform.rest.all(route) for route in _LISTS}
    for endpoint in answers["endpoints"]:
        del endpoint["status"]  # Whether a worker has it loaded just now.
    for route, parts in _PARTS.items():
        for item in answers[route]:
            answers |= {path: platform.rest.all(path) for path in (f"{route}/{item['id']}/{part}" for part in parts)}
    for route in ("files", "fine_tuning/jobs", "batches"):
        answers[f"v1/{route}"] = platform.rest.call("GET", f"{platform.url}/v1/{route}")["data"]
    return answers | {"job-defaults": platform.rest.call("GET", "job-defaults")}


def losses(then, now, where=""):
    """A later answer may have more fields, and must have the same values in the old ones."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key in sorted(then.keys() - _PASSING):
            yield from losses(then[key], now[key], f"{where}/{key}") if key in now else [f"{where}/{key} is gone"]
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from losses(*pair, f"{where}/{index}")
    elif then != now:
        yield f"{where} was {then!r} and is {now!r}"
