import json

from tests.support.http_server import serving
from tuneyard.client import Client

READY = {
    "name": "rows.jsonl",
    "status": "ready",
    "format": "chat",
    "validation_progress": 1,
    "storage": "stor_1",
    "region": "near",
    "size": 3,
    "sha256": "same",
    "hub": None,
    "options": {},
    "skip_bad_rows": False,
    "created_at": "2026-01-01T00:00:00Z",
    "expires_at": None,
}
STORAGE = {"id": "stor_1", "name": "one", "region": "near", "bucket": None, "created_at": "2026-01-01T00:00:00Z"}


def test_of_equal_datasets_the_oldest_that_will_stay_is_used(tmp_path):
    expiring = READY | {"id": "expiring", "expires_at": "2026-01-02T00:00:00Z"}
    newest_first = [READY | {"id": "new"}, READY | {"id": "old"}, expiring]
    (tmp_path / "rows.jsonl").write_text("{}\n")

    def respond(method, path, headers, body):
        page = {"results": [STORAGE] if "storages" in path else newest_first, "next": None}
        return 200, {"Content-Type": "application/json"}, json.dumps(page).encode()

    with serving(respond) as port:
        assert Client(f"http://127.0.0.1:{port}", "key").upload(tmp_path / "rows.jsonl").id == "old"
