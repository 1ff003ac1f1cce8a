"""Celery task and queue names, and the settings that both Celery apps share.

A message carries only an id. The database is the truth, so a lost or repeated message does no harm.
"""

import ssl
from typing import Any

ACCEPT_ATTEMPT = "tuneyard.accept_attempt"
VALIDATE_DATASET = "tuneyard.validate_dataset"
VALIDATE_JOB = "tuneyard.validate_job"
ADVANCE_SWEEP = "tuneyard.advance_sweep"
VALIDATE_GENERATION = "tuneyard.validate_generation"
TIDY = "tuneyard.tidy"
PURGE = "tuneyard.purge"
CLEAN_UP = "tuneyard.sweep"

SERVER_QUEUE = "tuneyard.server"


def worker_queue(worker_id: str) -> str:
    return f"tuneyard.worker.{worker_id}"


def celery_settings(broker_url: str) -> dict[str, Any]:
    transport_options: dict[str, Any] = {}
    if broker_url.startswith("sqla+sqlite"):
        # The bare package has no kombu.
        from tuneyard.common import sqlite_broker

        sqlite_broker.install()
    else:
        transport_options = {
            "socket_timeout": 10,
            "socket_connect_timeout": 2,
            "socket_keepalive": True,
            "max_retries": 0,
        }
    return {
        # Not `broker_url`, which a CELERY_BROKER_URL in the environment would override for both apps.
        "broker_read_url": broker_url,
        "broker_write_url": broker_url,
        # kombu would trust any certificate. A URL's own `ssl_` parameters, such as `ssl_ca_certs`, replace these.
        "broker_use_ssl": broker_url.startswith("rediss:")
        and {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True},
        "broker_transport_options": transport_options,
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "task_publish_retry": False,
        "task_ignore_result": True,
        "worker_enable_remote_control": False,
        "worker_hijack_root_logger": False,
        "worker_prefetch_multiplier": 1,
    }
