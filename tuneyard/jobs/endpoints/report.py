"""An endpoint as the API and the pages show it."""

from django.db.models import Prefetch, QuerySet

from tuneyard.jobs.endpoints.warm import base_of, with_bases
from tuneyard.jobs.models import Endpoint, EndpointVersion, Host
from tuneyard.platform.models import Team
from tuneyard.spec import endpoint as api

_SHOWN_VERSIONS = 100


def endpoints_of(team: Team) -> QuerySet[Endpoint]:
    """With what `describe` reads."""
    versions = EndpointVersion.objects.select_related("created_by", "weights").defer("weights__stored_manifest")
    return with_bases(team.endpoints.all()).prefetch_related(
        Prefetch("versions", versions[:_SHOWN_VERSIONS], "newest_versions")
    )


def newest_versions(endpoint: Endpoint) -> list[EndpointVersion]:
    return endpoint.newest_versions  # type: ignore[attr-defined]


def describe(endpoint: Endpoint) -> api.Endpoint:
    versions = newest_versions(endpoint)
    status, reason = _state(endpoint)
    return api.Endpoint(
        name=endpoint.name,
        model=versions[0].about["model"],
        keep_warm=endpoint.keep_warm,
        status=status,
        waiting_reason=reason or None,
        version=versions[0].number,
        rollback_to=versions[0].before,
        history=[
            api.EndpointVersion(
                **version.about,
                version=version.number,
                is_deleted=version.is_deleted and version.weights_id != endpoint.weights_id,
                undoes=version.undoes,
                changed_by=version.created_by.username,
                created_at=version.created_at,
            )
            for version in versions
        ],
        created_at=endpoint.created_at,
    )


def _state(endpoint: Endpoint) -> tuple[api.Status, str]:
    host = Host.objects.filter(team=endpoint.team_id, idempotency_key=base_of(endpoint).key).first()
    if host is None:
        return ("waiting", endpoint.why_not_warm) if endpoint.keep_warm else ("unloaded", "")
    if host.status == Host.Status.QUEUED:
        return "waiting", host.waiting_reason
    return "loaded" if host.is_loaded else "loading", ""
