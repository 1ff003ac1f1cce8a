"""A proxy in front of the real store that makes transfers go wrong in the ways that networks do."""

import time
from urllib.parse import parse_qs, urlsplit

import httpx


class SlowStore:
    def __init__(self, store_port):
        self.faults = {}
        """By (method, end of the key, part number or range), what to do the first time: expire, corrupt or drop."""
        self.answers = []
        self._port = store_port

    def __call__(self, method, path, headers, body):
        url = urlsplit(path)
        query = parse_qs(url.query)
        piece = query.get("partNumber", [None])[0] or headers.get("Range", "").partition("-")[0]
        key = next(
            (key for key in list(self.faults) if key == (method, key[1], piece) and url.path.endswith(key[1])), None
        )
        fault = self.faults.pop(key, None)
        if fault == "expire":
            time.sleep(int(query["X-Amz-Expires"][0]) + 1.5)
        elif fault == "corrupt":
            body = bytes([body[0] ^ 1]) + body[1:]
        elif fault == "drop":
            return None
        # The Host header passes through, since the signature covers it.
        target = f"http://127.0.0.1:{self._port}{path}"
        response = httpx.request(method, target, headers=dict(headers), content=body, trust_env=False, timeout=60)
        self.answers.append((method, fault, response.status_code))
        return response.status_code, {"ETag": response.headers.get("ETag", "")}, response.content

    def refused(self, fault):
        return sorted(method for method, seen, status in self.answers if seen == fault and status in (400, 403))
