"""What a webhook's receiver is sent, and what its owner sets and sees."""

from datetime import datetime
from typing import Annotated, Literal, get_args

from pydantic import Field

from tuneyard.common.schema import Message, Settings
from tuneyard.spec.fields import Name
from tuneyard.spec.replies import Growing

JobEventType = Literal[
    "job.queued", "job.running", "job.paused", "job.blocked", "job.succeeded", "job.failed", "job.cancelled"
]
JOB_EVENT_TYPES: tuple[JobEventType, ...] = get_args(JobEventType)
TEST_EVENT_TYPE = "webhook.test"
FOR_PEOPLE: tuple[JobEventType, ...] = ("job.blocked", "job.succeeded", "job.failed", "job.cancelled")
WebhookFormat = Literal["standard", "slack", "teams"]

_Url = Annotated[str, Field(min_length=1, max_length=2000)]
_EventTypes = Annotated[list[JobEventType], Field(min_length=1, max_length=100)]


class NewWebhook(Settings):
    url: _Url
    """An http or https URL. It is stored encrypted, and only its origin is shown again."""
    name: Name | None = None
    """Default: the URL's host."""
    events: _EventTypes | None = None
    """Default: all, or for Slack and Teams when a job ends or is blocked."""
    format: WebhookFormat | None = None
    """A message for a program, or one for people in Slack or Teams. Default: told from the URL's host."""


class WebhookChange(Settings):
    """What is left out stays as it is."""

    url: _Url | None = None
    name: Name | None = None
    events: _EventTypes | None = None
    format: WebhookFormat | None = None
    enabled: bool | None = None
    """Turning it off also gives up its pending deliveries."""


class WebhookJobError(Message):
    code: str
    message: str


class WebhookJob(Message):
    """The job as it was just after the change."""

    id: str
    name: str
    status: str
    sequence: int
    """The number of this change among the job's events. Of two messages, the later has the higher."""
    team_id: str
    method: str | None
    model: str
    step: int
    total_steps: int | None
    error: WebhookJobError | None
    url: str
    """Of its page."""
    created_by: str | None = None
    verdict: str | None = None
    """In words, once it has succeeded."""
    early_stop_reason: str | None = None
    waiting_reason: str | None = None
    """Why it waits, as when it is blocked."""
    resumable: bool = False
    """It has failed, and can go on once the cause is put right."""


class WebhookMessage(Message):
    version: int
    id: str
    """The same as the `webhook-id` header."""
    type: str
    timestamp: datetime
    """Of the change."""
    data: WebhookJob | None
    """Null in a test."""


class WebhookTry(Message):
    time: datetime
    seconds: float
    status_code: int | None
    """Null if the receiver gave no answer."""
    error: str | None


class Webhook(Message):
    id: str
    name: str
    origin: str
    """The URL's scheme, host and port."""
    events: list[Growing[JobEventType]]
    format: Growing[WebhookFormat] = "standard"
    enabled: bool
    paused: bool = False
    """Whoever gave its URL no longer manages the team. Its deliveries wait until an owner confirms it."""
    created_at: datetime


class WebhookWithSecret(Webhook):
    secret: str
    """For checking signatures. It is not shown again."""


class NotificationsChange(Settings):
    events: list[JobEventType] = Field(max_length=100)
    """Of your own jobs, in every team. An empty list means no email."""


class Notifications(Message):
    available: bool
    """Whether this server sends email."""
    email: str | None
    """It is set on the account page, or by single sign-on."""
    events: list[Growing[JobEventType]]
    last_error: str | None
    """Why the last email was not sent, if it was not."""


class WebhookDelivery(Message):
    id: str
    status: Growing[Literal["pending", "succeeded", "failed"]]
    message: WebhookMessage
    tries: list[WebhookTry]
    """The last 20, oldest first."""
    next_try_at: datetime | None
    created_at: datetime
