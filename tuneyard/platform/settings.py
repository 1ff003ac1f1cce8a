"""Django settings, all from the environment. docs/deployment.md lists the variables."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dj_database_url

from tuneyard import __version__
from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.errors import UserError
from tuneyard.common.logs import logging_config
from tuneyard.common.schema import parse
from tuneyard.platform.mail_config import read_mail_server
from tuneyard.platform.sso.config import read_passwords, read_single_sign_on


def _list(name: str) -> list[str]:
    return [item.strip() for item in os.environ.get(name, "").split(",") if item.strip()]


def _number(name: str, default: float, *, least: float = 0) -> float:
    with suppress(ValueError):
        if least <= (number := float(os.environ.get(name) or default)) < math.inf:
            return number
    raise UserError(f"{name} is '{os.environ[name]}'. Set it to a number of {least:g} or more, such as {default:g}.")


def _origin(name: str, default: str) -> str:
    url = (os.environ.get(name) or default).rstrip("/")
    with suppress(ValueError):
        parts = urlsplit(url)
        # Reading the port is what checks it.
        if url in (f"http://{parts.netloc}", f"https://{parts.netloc}") and parts.hostname and parts.port != 0:
            return url
    example = "https://tuneyard.example.com or http://[::1]:8000"
    raise UserError(f"{name} is '{url}'. Set it to an address with a scheme and no path, such as {example}.")


def _address_policy(name: str) -> AddressPolicy:
    try:
        return parse(AddressPolicy, {"allowed": _list(name)})
    except UserError as error:
        raise UserError(f"{name}: {error.fields['allowed']}") from None


HOME = Path(os.environ.get("TUNEYARD_HOME") or "~/.tuneyard").expanduser().resolve()
PUBLIC_URL = _origin("TUNEYARD_PUBLIC_URL", "http://127.0.0.1:8000")
EMBEDDED = os.environ.get("TUNEYARD_EMBEDDED") == "1"

LEASE_SECONDS = _number("TUNEYARD_LEASE_SECONDS", 120, least=1)
HEARTBEAT_SECONDS = _number("TUNEYARD_HEARTBEAT_SECONDS", min(2, LEASE_SECONDS / 6), least=0.1)
MAX_FAILURES = int(_number("TUNEYARD_MAX_FAILURES", 5))
STALL_SECONDS = _number("TUNEYARD_STALL_SECONDS", 600, least=1)
IDLE_SECONDS = _number("TUNEYARD_IDLE_SECONDS", 300)
POLL_SECONDS = _number("TUNEYARD_POLL_SECONDS", 20)
CHAT_WAIT_SECONDS = _number("TUNEYARD_CHAT_WAIT_SECONDS", 120)
SIGNED_URL_SECONDS = int(_number("TUNEYARD_SIGNED_URL_SECONDS", 3600, least=1))
PART_BYTES = int(_number("TUNEYARD_PART_MIB", 16, least=1) * 2**20)
REWARD_TRIALS = int(_number("TUNEYARD_REWARD_TRIALS", 2, least=1))
DATASETS_FOLDER = Path(folder) if (folder := os.environ.get("TUNEYARD_DATASETS")) else None

ADDRESS_POLICY = _address_policy("TUNEYARD_ALLOWED_ADDRESSES")
TRUSTED_PROXIES = _list("TUNEYARD_TRUSTED_PROXIES") or ["127.0.0.1", "::1"]
API_REQUESTS_PER_MINUTE = int(_number("TUNEYARD_API_REQUESTS_PER_MINUTE", 60_000))
SIGN_IN_TRIES = int(_number("TUNEYARD_SIGN_IN_TRIES", 10))
# redis-py does not know Celery's spelling, CERT_REQUIRED.
RATE_LIMIT_REDIS_URL = re.sub(r"(?<=ssl_cert_reqs=)CERT_(\w+)", lambda it: it[1].lower(), os.getenv("REDIS_URL", ""))
METRICS_TOKEN = os.environ.get("TUNEYARD_METRICS_TOKEN", "")

DEFAULT_FROM_EMAIL = os.environ.get("TUNEYARD_EMAIL_FROM", "").strip()
EMAIL_HOST, EMAIL_PORT, EMAIL_USE_TLS, EMAIL_USE_SSL = read_mail_server(
    os.environ.get("TUNEYARD_SMTP_URL", ""), DEFAULT_FROM_EMAIL
)
EMAIL_HOST_USER = os.environ.get("TUNEYARD_SMTP_USER", "")
EMAIL_HOST_PASSWORD = os.environ.get("TUNEYARD_SMTP_PASSWORD", "")
EMAIL_TIMEOUT = 15

BROKER_URL = os.environ.get("REDIS_URL") or f"sqla+sqlite:///{HOME / 'broker.sqlite3'}"
# Workers can reach this one, so it is never the server's own by default. Without it they learn of work by heartbeat.
FLEET_BROKER_URL = os.environ.get("TUNEYARD_FLEET_BROKER_URL")

SECRET_KEY_FILE = HOME / "secret_key"
SECRET_KEY = os.environ.get("TUNEYARD_SECRET_KEY") or (
    SECRET_KEY_FILE.read_text().strip() if SECRET_KEY_FILE.exists() else ""
)
SECRET_KEY_FALLBACKS = _list("TUNEYARD_OLD_SECRET_KEYS")

# Django compares an IPv6 address with its brackets on.
_public_host = f"[{_host}]" if ":" in (_host := urlsplit(PUBLIC_URL).hostname or "") else _host
ALLOWED_HOSTS = [_public_host, "localhost", "127.0.0.1", "[::1]", *_list("TUNEYARD_ALLOWED_HOSTS")]
CSRF_TRUSTED_ORIGINS = [PUBLIC_URL]
SESSION_COOKIE_NAME = "tuneyard_session"
CSRF_COOKIE_NAME = "tuneyard_csrf"
if PUBLIC_URL.startswith("https://"):
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_REDIRECT, SECURE_SSL_HOST = True, urlsplit(PUBLIC_URL).netloc
    # Workers and probes may come from inside, past the proxy. A program has sent its key before any redirect.
    SECURE_REDIRECT_EXEMPT = [r"^(api|finetunesdk|storage|v1)/", r"^(healthz|metrics)$"]
    SECURE_HSTS_SECONDS = int(_number("TUNEYARD_HSTS_SECONDS", 30 * 86400))
    SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True

_database: dict[str, Any] = dict(
    dj_database_url.parse(url)
    if (url := os.environ.get("DATABASE_URL"))
    else {"ENGINE": "django.db.backends.sqlite3", "NAME": HOME / "tuneyard.sqlite3"}
)
if _database["ENGINE"].endswith("sqlite3"):
    # A deferred transaction that reads and then writes fails at once under contention; an immediate one waits.
    _options = {"transaction_mode": "IMMEDIATE", "timeout": 30, "init_command": "PRAGMA journal_mode=WAL"}
else:
    from tuneyard.platform.postgres import Connection

    _connections = int(_number("TUNEYARD_DATABASE_CONNECTIONS", 20, least=1))
    _options = {
        "pool": {"min_size": 1, "max_size": _connections, "timeout": 10, "connection_class": Connection},
        "connect_timeout": 10,
        "keepalives_idle": 30,
        "keepalives_interval": 10,
        "keepalives_count": 3,
        # Keepalives are not sent while a query waits to be acknowledged.
        "tcp_user_timeout": 30_000,
    }
    _database["CONN_HEALTH_CHECKS"] = True
    # Behind a pooler, the next fetch from such a cursor may go to another connection.
    _database["DISABLE_SERVER_SIDE_CURSORS"] = True
DATABASES = {"default": _database | {"OPTIONS": _options | _database.get("OPTIONS", {})}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "tuneyard.platform",
    "tuneyard.jobs",
    "tuneyard.api",
    "tuneyard.frontend",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "allauth",
    "allauth.account",
    "allauth.socialaccount",
    "allauth.socialaccount.providers.openid_connect",
    "django_htmx",
    "rest_framework",
    "drf_spectacular",
    "drf_spectacular_sidecar",
]
MIDDLEWARE = [
    "tuneyard.platform.web.middleware.observe",
    "django.middleware.security.SecurityMiddleware",
    "tuneyard.platform.web.middleware.content_security_policy",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "allauth.account.middleware.AccountMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
ROOT_URLCONF = "tuneyard.urls"
TIME_ZONE = "UTC"

AUTH_USER_MODEL = "platform.User"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 10}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
SINGLE_SIGN_ON: Any = read_single_sign_on(os.environ)
PASSWORDS = read_passwords(os.environ.get("TUNEYARD_PASSWORDS", ""), SINGLE_SIGN_ON)
OIDC_KEY_DAYS = _number("TUNEYARD_OIDC_KEY_DAYS", 30)
SOCIALACCOUNT_ADAPTER = "tuneyard.platform.sso.provider.Adapter"
SOCIALACCOUNT_PROVIDERS = {"openid_connect": {"provider_class": "tuneyard.platform.sso.provider.Provider"}}
SOCIALACCOUNT_REQUESTS_TIMEOUT = 10
SOCIALACCOUNT_SOCIALACCOUNT_STR = lambda account: "Connected"  # noqa: E731
LOGIN_URL = "sign-in"
LOGIN_REDIRECT_URL = "jobs"
LOGOUT_REDIRECT_URL = "sign-in"

STATIC_URL = "/static/"
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
DATA_UPLOAD_MAX_MEMORY_SIZE = 8 * 2**20
# However small it is, an uploaded file is read by its path.
FILE_UPLOAD_HANDLERS = ["django.core.files.uploadhandler.TemporaryFileUploadHandler"]

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [],
    "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.JSONParser"],
    # The views check callers themselves. With the default, the schema would say that no route needs a key.
    "DEFAULT_PERMISSION_CLASSES": [],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "URL_FORMAT_OVERRIDE": None,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Tuneyard",
    "DESCRIPTION": "Upload data, submit fine-tuning jobs, follow them and download the results.",
    "VERSION": __version__,
    "OAS_VERSION": "3.1.0",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "SERVE_INCLUDE_SCHEMA": False,
    # Or a PATCH would rename its body's model, and that model's subclasses, on every route.
    "COMPONENT_SPLIT_PATCH": False,
    # Choices stay inside their fields: as components, two fields of one name would collide.
    "POSTPROCESSING_HOOKS": [],
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "SIDECAR",
    "SWAGGER_UI_SETTINGS": {"deepLinking": True, "validatorUrl": None},
}

LOGGING_CONFIG = "tuneyard.common.logs.configure_logging"
LOGGING = logging_config()
LOGGING["filters"] = {"requests": {"()": "tuneyard.platform.web.log_filters.RequestFilter"}}
LOGGING["handlers"]["console"]["filters"] = ["requests"]
# A 4xx is the client's business.
LOGGING["loggers"]["django.request"] = {"level": "ERROR"}
