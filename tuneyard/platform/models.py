"""People, their teams, and their credentials."""

from datetime import datetime, timedelta
from functools import partial
from typing import Self

from django.conf import settings
from django.contrib.auth.models import AbstractUser
from django.db import models
from django.db.models import Q
from django.utils import timezone

from tuneyard.platform.encryption import decrypt, encrypt
from tuneyard.platform.tokens import hash_token, new_id, new_token


def id_field(prefix: str) -> "models.CharField[str, str]":
    return models.CharField(primary_key=True, max_length=32, default=partial(new_id, prefix), editable=False)


class User(AbstractUser):
    """A superuser is a site admin."""

    # Whether they sign in through the provider, and whether it is their groups there that make them a site admin.
    uses_provider = models.BooleanField(default=False, editable=False)
    admin_from_groups = models.BooleanField(default=False, editable=False)

    @property
    def must_sign_in_again(self) -> bool:
        """The provider is only asked at a sign-in, so someone whom it has shut out would keep their keys for ever."""
        if not (self.uses_provider and settings.SINGLE_SIGN_ON and settings.OIDC_KEY_DAYS):
            return False
        return (timezone.now() - (self.last_login or self.date_joined)) / timedelta(days=1) > settings.OIDC_KEY_DAYS

    def secret(self, kind: "Secret.Kind") -> str | None:
        saved = self.secrets.filter(kind=kind).first()
        return decrypt(saved.encrypted_value) if saved else None

    def save_secret(self, kind: "Secret.Kind", value: str) -> None:
        self.secrets.update_or_create(kind=kind, defaults={"encrypted_value": encrypt(value)})


class Secret(models.Model):
    class Kind(models.TextChoices):
        WANDB = "wandb", "Weights & Biases key"
        SWANLAB = "swanlab", "SwanLab key"
        # Its server's URL, a space and the key, which goes to no other server.
        MLFLOW = "mlflow", "MLflow key"
        HUB = "hub", "Hugging Face token"

    user = models.ForeignKey(User, models.CASCADE, related_name="secrets")
    kind = models.CharField(max_length=16, choices=Kind)
    encrypted_value = models.TextField()
    saved_at = models.DateTimeField(auto_now=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "kind"], name="one_secret_of_a_kind")]

    def __str__(self) -> str:
        return self.get_kind_display()


class Team(models.Model):
    id = id_field("team")
    name = models.CharField(max_length=100, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name


class Role(models.TextChoices):
    """Highest first."""

    OWNER = "owner"
    MEMBER = "member"
    VIEWER = "viewer"


class Membership(models.Model):
    """Who is acting, and for which team. Every request resolves to one of these."""

    user = models.ForeignKey(User, models.CASCADE, related_name="memberships")
    team = models.ForeignKey(Team, models.CASCADE, related_name="memberships")
    role = models.CharField(max_length=16, choices=Role, default=Role.MEMBER)
    # Then each sign-in sets its role, or ends it.
    from_groups = models.BooleanField(default=False, editable=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "team"], name="one_membership_a_team")]

    def __str__(self) -> str:
        return f"{self.user} in {self.team}"

    @property
    def manages_team(self) -> bool:
        return self.role == Role.OWNER or self.user.is_superuser

    @property
    def can_change(self) -> bool:
        """Whether they may change anything, use a GPU or run code. `auth.permissions` builds on this."""
        return self.role == Role.MEMBER or self.manages_team

    def has_at_least(self, role: str) -> bool:
        return Role.values.index(self.role) <= Role.values.index(role)

    @classmethod
    def managing(cls) -> "models.QuerySet[Membership]":
        """Active owners and site admins. An invitation or a webhook works only while its creator is one of them."""
        found = cls.objects.filter(Q(role=Role.OWNER) | Q(user__is_superuser=True), user__is_active=True)
        if settings.SINGLE_SIGN_ON and settings.OIDC_KEY_DAYS:
            # As `User.must_sign_in_again`.
            since = timezone.now() - timedelta(days=settings.OIDC_KEY_DAYS)
            return found.exclude(user__uses_provider=True, user__last_login__lt=since)
        return found


class Invitation(models.Model):
    LIFETIME = timedelta(days=7)

    id = id_field("invite")
    team = models.ForeignKey(Team, models.CASCADE, related_name="invitations")
    made_by = models.ForeignKey(Membership, models.CASCADE, related_name="invitations")
    role = models.CharField(max_length=16, choices=Role)
    token_hash = models.CharField(max_length=64, unique=True)
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Invitation to {self.team}"

    @classmethod
    def issue(cls, maker: Membership, role: str) -> tuple[Self, str]:
        token = new_token("tyi")
        invitation = cls(team=maker.team, made_by=maker, role=role, token_hash=hash_token(token))
        invitation.expires_at = timezone.now() + cls.LIFETIME
        invitation.save()
        return invitation, token

    @classmethod
    def find(cls, token: str) -> "Invitation | None":
        return cls.usable().filter(token_hash=hash_token(token)).first()

    @classmethod
    def usable(cls) -> "models.QuerySet[Invitation]":
        """Each works only while its creator manages the team, or a removed owner could invite themselves back."""
        return cls.objects.filter(made_by__in=Membership.managing(), expires_at__gt=timezone.now())

    def accept(self, user: User) -> Membership | None:
        """Deleting the row is the claim, so two people cannot both use one link. It never lowers a role."""
        if not Invitation.objects.filter(pk=self.pk).delete()[0]:
            return None
        membership = Membership.objects.get_or_create(user=user, team=self.team, defaults={"role": self.role})[0]
        if not membership.has_at_least(self.role):
            membership.role = self.role
            membership.save(update_fields=["role"])
        return membership


class ApiKey(models.Model):
    """Acts as its owner in one team, and ends with that membership."""

    id = id_field("key")
    membership = models.ForeignKey(Membership, models.CASCADE, related_name="api_keys")
    name = models.CharField(max_length=100)
    token_hash = models.CharField(max_length=64, unique=True)
    hint = models.CharField(max_length=16)
    read_only = models.BooleanField(default=False)
    # For an application: it calls the team's endpoints, and can read nothing.
    endpoints_only = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True)
    last_used_at = models.DateTimeField(null=True)
    revoked_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def issue(
        cls,
        membership: Membership,
        name: str,
        *,
        read_only: bool = False,
        endpoints_only: bool = False,
        expires_at: datetime | None = None,
    ) -> tuple[Self, str]:
        """The token is returned this once; only its hash is stored."""
        token = new_token("ty")
        key = cls(
            membership=membership, name=name, read_only=read_only, endpoints_only=endpoints_only, expires_at=expires_at
        )
        key.token_hash, key.hint = hash_token(token), f"ty_…{token[-4:]}"
        key.save()
        return key, token

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= timezone.now()

    def note_use(self) -> None:
        """At most one write a minute, so that a polling client does not write on every read."""
        now = timezone.now()
        before = now - timedelta(minutes=1)
        if self.last_used_at is None or self.last_used_at < before:
            stale = Q(last_used_at=None) | Q(last_used_at__lt=before)
            ApiKey.objects.filter(stale, pk=self.pk).update(last_used_at=now)


class SentForm(models.Model):
    """One sending of a page's form. See `platform.web.sent_forms`."""

    digest = models.CharField(primary_key=True, max_length=64)
    sent_at = models.DateTimeField(auto_now_add=True, db_index=True)
    led_to = models.TextField(blank=True)


class AuditEntry(models.Model):
    """Names are copied in, so that an entry outlives what it is about."""

    time = models.DateTimeField(auto_now_add=True)
    team = models.ForeignKey(Team, models.SET_NULL, null=True, related_name="audit_entries", db_index=False)
    username = models.CharField(max_length=150, blank=True)
    action = models.CharField(max_length=64)
    subject_id = models.CharField(max_length=200, blank=True)
    subject_name = models.CharField(max_length=200, blank=True)
    details = models.JSONField(default=dict)
    address = models.CharField(max_length=200, blank=True)
    key_id = models.CharField(max_length=32, blank=True)

    class Meta:
        indexes = [models.Index(fields=["team", "-id"])]

    def __str__(self) -> str:
        return " ".join(filter(None, [self.action, self.subject_id, self.username and f"by {self.username}"]))
