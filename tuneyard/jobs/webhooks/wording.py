"""A message as people read it: in an email, in Slack or in Teams. Users' text is never markup in any of them."""

from dataclasses import dataclass
from html import escape
from typing import Any

from django.conf import settings

from tuneyard.platform.mail import one_line
from tuneyard.spec.webhooks import WebhookMessage

# Slack takes 3,000 characters in a block, and escaping makes up to five of one.
_LONGEST_LINE = 590
_NEWS = {
    "job.queued": "Job queued",
    "job.running": "Job started",
    "job.paused": "Job paused",
    "job.blocked": "Job cannot start",
    "job.succeeded": "Job succeeded",
    "job.failed": "Job failed",
    "job.cancelled": "Job cancelled",
}


@dataclass(frozen=True)
class Notice:
    title: str
    lines: list[str]
    url: str


def notice(message: WebhookMessage) -> Notice:
    if (job := message.data) is None:
        return Notice(
            "A test from Tuneyard", ["News of the team's jobs will arrive here."], f"{settings.PUBLIC_URL}/jobs"
        )
    facts = [job.model, job.total_steps and f"step {job.step:,} of {job.total_steps:,}"]
    lines = [
        job.error and job.error.message,
        job.resumable and "Once that is put right, resume it. It keeps its checkpoints.",
        job.waiting_reason,
        job.early_stop_reason,
        job.verdict,
        " · ".join(str(fact) for fact in [*facts, job.created_by and f"submitted by {job.created_by}"] if fact),
    ]
    title = _short(f"{_NEWS[message.type]}: {job.name}")
    return Notice(title, [_short(line) for line in lines if isinstance(line, str) and line], job.url)


def _short(text: str) -> str:
    return line if len(line := one_line(text)) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 1]}…"


def email_body(told: Notice) -> str:
    footer = f"Choose which of these you get at {settings.PUBLIC_URL}/account"
    return "\n\n".join([told.title, *told.lines, told.url, f"-- \n{footer}\n"])


def for_slack(told: Notice) -> dict[str, Any]:
    title, *lines = (escape(text, quote=False) for text in (told.title, *told.lines))
    blocks = [
        {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}} for text in (title, *lines)
    ]
    link = {"type": "mrkdwn", "text": f"<{told.url}|Open in Tuneyard>", "verbatim": True}
    return {
        "text": title,
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
        "blocks": [*blocks, {"type": "context", "elements": [link]}],
    }


def for_teams(told: Notice) -> dict[str, Any]:
    def paragraph(text: str, **style: str) -> dict[str, Any]:
        # A TextBlock would be read as Markdown. A TextRun knows only {{DATE(…)}} and {{TIME(…)}}.
        return {
            "type": "RichTextBlock",
            "inlines": [{"type": "TextRun", "text": text.replace("{{", "{\u200b{"), **style}],
        }

    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [paragraph(told.title, weight="Bolder"), *map(paragraph, told.lines)],
        "actions": [{"type": "Action.OpenUrl", "title": "Open in Tuneyard", "url": told.url}],
    }
    return {
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
    }
