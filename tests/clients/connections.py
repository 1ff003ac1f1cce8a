"""Reaching the platform with either client, directly or through a proxy that repeats every request."""

import io
import os
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import hpcai
import httpx
import tinker
from safetensors.torch import load

from tests.support.http_server import serving

WEIGHTS = "adapter_model.safetensors"


def connect_hpcai(url):
    return hpcai.ServiceClient(base_url=f"{url}/finetunesdk", api_key=os.environ["TUNEYARD_API_KEY"])


def connect_tinker(url):
    return tinker.ServiceClient(base_url=f"{url}/finetunesdk", api_key="tml-" + os.environ["TUNEYARD_API_KEY"])


def archived_files(archive):
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:gz") as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def hpcai_weights(service, run):
    path = run.save_weights_for_sampler("compared").result().path
    archive = service.create_rest_client().download_checkpoint_archive_by_checkpoint_path(path).result()
    return load(archived_files(archive)[WEIGHTS])


def tinker_weights(tinker_rest, run, name="compared"):
    path = run.save_weights_external(name).result().path
    url = tinker_rest.get_external_weights_urls(path).result().urls[WEIGHTS]
    return load(httpx.get(url, trust_env=False).raise_for_status().content)


@contextmanager
def sending_twice(url):
    """Yields its URL and a count by route. By turns, the repeat races the first try or follows its answer."""
    routes = Counter()

    def respond(method, path, headers, body):
        def send():
            kept = {name: value for name, value in headers.items() if name.lower() != "host"}
            return http.request(method, url + path, headers=kept, content=body)

        route = path.rpartition("/")[2]
        routes[route] += 1
        first = pool.submit(send)
        if routes[route] % 2 == 0:
            first.result()
        second = send()
        first.result()
        return second.status_code, {"content-type": second.headers.get("content-type", "")}, second.content

    with httpx.Client(trust_env=False, timeout=60) as http, ThreadPoolExecutor(16) as pool, serving(respond) as port:
        yield f"http://127.0.0.1:{port}", routes
