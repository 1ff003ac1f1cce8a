"""The operator's settings for single sign-on. Django's settings import this, so it imports nothing of Django."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tuneyard.common.errors import UserError

EVERYONE = "*"
SITE_ADMIN = "site-admin"
_ROLES = "owner|member|viewer"
# The last equals sign counts, since an LDAP group's name has some of its own.
_RULE = re.compile(rf"(?P<group>.+?)\s*=\s*(?:{SITE_ADMIN}|(?P<team>[^=]{{1,100}}?)\s*:\s*(?P<role>{_ROLES}))")


@dataclass(frozen=True)
class Rule:
    group: str
    team: str | None
    """None makes a site admin."""
    role: str | None


@dataclass(frozen=True)
class SingleSignOn:
    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    name: str
    scopes: list[str]
    groups_claim: str
    rules: list[Rule]


def read_single_sign_on(environment: Mapping[str, str]) -> SingleSignOn | None:
    def text(name: str) -> str:
        return environment.get(name, "").strip()

    required = ("TUNEYARD_OIDC_ISSUER", "TUNEYARD_OIDC_CLIENT_ID")
    if not any(map(text, required)):
        return None
    if missing := [name for name in required if not text(name)]:
        raise UserError(f"Single sign-on needs {missing[0]} too. Your provider shows it.")
    scopes = text("TUNEYARD_OIDC_SCOPES").replace(",", " ").split()
    return SingleSignOn(
        issuer=_issuer(text("TUNEYARD_OIDC_ISSUER")),
        client_id=text("TUNEYARD_OIDC_CLIENT_ID"),
        client_secret=text("TUNEYARD_OIDC_CLIENT_SECRET"),
        name=text("TUNEYARD_OIDC_NAME") or "single sign-on",
        scopes=["openid", "profile", "email", *scopes],
        groups_claim=text("TUNEYARD_OIDC_GROUPS_CLAIM") or "groups",
        rules=[_rule(part.strip()) for part in re.split(r"[;\n]", text("TUNEYARD_OIDC_GROUPS")) if part.strip()],
    )


def read_passwords(value: str, single_sign_on: SingleSignOn | None) -> bool:
    """Whether people may sign in with a password."""
    if (word := value.strip().lower()) in ("", "on", "1", "true"):
        return True
    if word not in ("off", "0", "false"):
        raise UserError(f"TUNEYARD_PASSWORDS is '{value}'. Set it to on or off.")
    if single_sign_on is None:
        raise UserError("TUNEYARD_PASSWORDS is off, so nobody could sign in. Set up single sign-on first.")
    return False


def _issuer(url: str) -> str:
    issuer = url.rstrip("/").removesuffix("/.well-known/openid-configuration")
    # Only TLS shows that a token comes from the provider.
    if re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?(/[^\s?#]*)?", issuer) and (
        issuer.startswith("https") or urlsplit(issuer).hostname in ("localhost", "127.0.0.1", "::1")
    ):
        return issuer
    example = "https://login.example.com/realms/main"
    raise UserError(f"TUNEYARD_OIDC_ISSUER is '{url}'. Set it to your provider's https address, such as {example}.")


def _rule(text: str) -> Rule:
    match = _RULE.fullmatch(text)
    # Rules with a comma between them would be read as one, for a group that nobody is in.
    if match is None or re.search(rf"(:\s*({_ROLES})|=\s*{SITE_ADMIN})\b", match["group"]):
        raise UserError(
            f"TUNEYARD_OIDC_GROUPS has the rule '{text}'. Write GROUP=TEAM:ROLE, where the role is owner, member or "
            f"viewer, or GROUP={SITE_ADMIN}, and put a semicolon between rules."
        )
    return Rule(match["group"], match["team"], match["role"])
