import functools

import django.db.models.deletion
import django.db.models.fields.json
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import tuneyard.platform.tokens


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("platform", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Attempt",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("attempt",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("kind", models.CharField(max_length=16)),
                ("devices", models.JSONField(default=list)),
                ("order", models.CharField(blank=True, max_length=16)),
                ("order_reason", models.TextField(blank=True)),
                ("lease_expires_at", models.DateTimeField()),
                ("last_event", models.BigIntegerField(default=0)),
                (
                    "outcome",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("succeeded", "Succeeded"),
                            ("stopped", "Stopped"),
                            ("failed", "Failed"),
                            ("lost", "Lost"),
                        ],
                        max_length=16,
                    ),
                ),
                ("end_reason", models.CharField(blank=True, max_length=32)),
                ("failure", models.JSONField(null=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("accepted_at", models.DateTimeField(null=True)),
                ("started_at", models.DateTimeField(null=True)),
                ("reported_at", models.DateTimeField(null=True)),
                ("devices_released_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Discard",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("discard",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("prefix", models.CharField(max_length=1000)),
                ("due_at", models.DateTimeField(db_index=True)),
                ("watch_until", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="GpuType",
            fields=[
                (
                    "name",
                    models.CharField(
                        help_text="A word of the card's name, such as H100.",
                        max_length=100,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "memory_gib",
                    models.FloatField(
                        help_text="Of one card. 0 for the CPU, where it is the machine's.", verbose_name="memory (GiB)"
                    ),
                ),
            ],
            options={
                "verbose_name": "GPU type",
                "ordering": ["-memory_gib", "name"],
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("claim", models.CharField(blank=True, max_length=32)),
                ("claim_due_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("claim_count", models.PositiveIntegerField(default=0)),
                ("validating_since", models.DateTimeField(default=django.utils.timezone.now)),
                ("validation_progress", models.FloatField(default=0)),
                ("name", models.CharField(max_length=200)),
                ("idempotency_key", models.CharField(blank=True, max_length=255)),
                ("request_sha256", models.CharField(max_length=64)),
                ("spec_version", models.PositiveSmallIntegerField(default=1)),
                ("stored_spec", models.JSONField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("validating", "Validating"),
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("paused", "Paused"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="validating",
                        max_length=16,
                    ),
                ),
                ("phase", models.CharField(blank=True, max_length=32)),
                ("waiting_reason", models.TextField(blank=True)),
                ("not_before", models.DateTimeField(null=True)),
                ("failure_count", models.PositiveSmallIntegerField(default=0)),
                ("error", models.JSONField(null=True)),
                ("last_event", models.BigIntegerField(default=0)),
                ("is_tidy", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("started_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                ("gpus", models.PositiveSmallIntegerField()),
                (
                    "priority",
                    models.SmallIntegerField(
                        choices=[(-2, "Chat"), (-1, "Low"), (0, "Normal"), (1, "High")], default=0
                    ),
                ),
                ("preemptible", models.BooleanField(default=False)),
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("job",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("method", models.CharField(blank=True, max_length=16)),
                ("encrypted_tracker_keys", models.JSONField(default=dict)),
                ("tracker_urls", models.JSONField(default=dict)),
                ("auto_settings", models.JSONField(default=list)),
                ("openai_request", models.JSONField(null=True)),
                ("step", models.PositiveIntegerField(default=0)),
                ("total_steps", models.PositiveIntegerField(null=True)),
                ("seconds_per_step", models.FloatField(null=True)),
                ("latest_metrics", models.JSONField(default=dict)),
                ("preflight", models.JSONField(null=True)),
                ("evaluation", models.JSONField(null=True)),
                ("early_stop_reason", models.TextField(blank=True)),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="LeaseClock",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("reading", models.DateTimeField()),
                ("advanced_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="ModelVersion",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("source", models.CharField(max_length=16)),
                ("name", models.CharField(max_length=200)),
                ("revision", models.CharField(max_length=200)),
                ("restricted", models.BooleanField(default=False)),
                ("parameters", models.BigIntegerField()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="Operation",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("op",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("key", models.CharField(blank=True, max_length=64)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("open", "Open"),
                            ("load", "Load"),
                            ("forward", "Forward"),
                            ("optim_step", "Optim Step"),
                            ("save", "Save"),
                            ("close", "Close"),
                            ("sample", "Sample"),
                            ("park", "Park"),
                            ("restore", "Restore"),
                        ],
                        max_length=16,
                    ),
                ),
                ("weights_id", models.CharField(blank=True, db_index=True, max_length=32)),
                ("details", models.JSONField(default=dict)),
                ("note", models.JSONField(default=dict)),
                ("request", models.TextField(blank=True)),
                ("outcome", models.TextField(blank=True)),
                ("request_bytes", models.BigIntegerField(default=0)),
                ("place", models.BigIntegerField(default=0)),
                ("delivery", models.BigIntegerField(null=True)),
                ("version", models.PositiveIntegerField(default=0)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("ended_at", models.DateTimeField(db_index=True, null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Piece",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("number", models.PositiveIntegerField()),
                ("drawn", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="Queue",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("version", models.BigIntegerField(default=0)),
                ("turns", models.JSONField(default=dict)),
                ("places", models.JSONField(default=dict)),
                ("placed_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Quota",
            fields=[
                (
                    "team",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="platform.team",
                    ),
                ),
                ("gpus", models.PositiveIntegerField(blank=True, null=True, verbose_name="GPUs at once")),
                ("gpu_hours", models.FloatField(blank=True, null=True, verbose_name="GPU-hours a month")),
                ("storage_gib", models.FloatField(blank=True, null=True, verbose_name="storage (GiB)")),
                ("high_priority", models.BooleanField(default=True, verbose_name="may use the high priority")),
            ],
        ),
        migrations.CreateModel(
            name="Reading",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("rows",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("format_version", models.PositiveSmallIntegerField(default=1)),
                ("options", models.JSONField()),
                ("stored_report", models.JSONField()),
                ("size", models.BigIntegerField(default=0)),
                ("sha256", models.CharField(max_length=64)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="Receipt",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("receipt",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("request_sha256", models.CharField(db_index=True, max_length=64)),
                ("tries", models.JSONField(default=list)),
                ("tried_at", models.DateTimeField(db_index=True)),
                ("answered_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Region",
            fields=[
                (
                    "name",
                    models.SlugField(
                        help_text="What job specs and `tuneyard worker --region` call it.",
                        primary_key=True,
                        serialize=False,
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Rollout",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("step", models.PositiveIntegerField()),
                ("groups", models.JSONField()),
            ],
            options={
                "ordering": ["step"],
            },
        ),
        migrations.CreateModel(
            name="Sampler",
            fields=[
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("model_name", models.CharField(max_length=200)),
                ("path", models.TextField(blank=True)),
                ("weights_id", models.CharField(blank=True, max_length=32)),
            ],
        ),
        migrations.CreateModel(
            name="StepSummary",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("width", models.PositiveIntegerField()),
                ("first_step", models.PositiveIntegerField()),
                ("metrics", models.JSONField()),
            ],
        ),
        migrations.CreateModel(
            name="Storage",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("storage",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("prefix", models.CharField(max_length=400)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="Tokenization",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("tokens",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("cache_key", models.CharField(max_length=128)),
                ("size", models.BigIntegerField()),
                ("sha256", models.CharField(max_length=64)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="UnorderedPart",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("part",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("size", models.BigIntegerField()),
                ("sha256", models.CharField(max_length=64)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="UnorderedUpload",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("upload",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("size", models.BigIntegerField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("completed", "Completed"),
                            ("cancelled", "Cancelled"),
                            ("expired", "Expired"),
                        ],
                        default="pending",
                        max_length=16,
                    ),
                ),
                ("read_settings", models.JSONField()),
                ("dataset_lifetime", models.DurationField(null=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("expires_at", models.DateTimeField(db_index=True)),
            ],
        ),
        migrations.CreateModel(
            name="Upload",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("upload",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("dataset_id", models.CharField(max_length=32)),
                ("name", models.CharField(max_length=200)),
                ("size", models.BigIntegerField()),
                ("part_size", models.BigIntegerField()),
                ("store_upload_id", models.TextField()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="UploadPart",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("number", models.PositiveIntegerField()),
                ("etag", models.CharField(max_length=200)),
            ],
        ),
        migrations.CreateModel(
            name="Webhook",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("hook",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("encrypted_url", models.TextField()),
                ("origin", models.TextField()),
                ("events", models.JSONField()),
                ("enabled", models.BooleanField(default=True)),
                ("encrypted_secret", models.TextField()),
                ("old_secrets", models.JSONField(default=list)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="WebhookDelivery",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("msg",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("body", models.TextField()),
                (
                    "status",
                    models.CharField(
                        choices=[("pending", "Pending"), ("succeeded", "Succeeded"), ("failed", "Failed")],
                        default="pending",
                        max_length=16,
                    ),
                ),
                ("due_at", models.DateTimeField(null=True)),
                ("failure_count", models.PositiveSmallIntegerField(default=0)),
                ("tries", models.JSONField(default=list)),
                ("created_at", models.DateTimeField(db_index=True)),
            ],
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("worker",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True)),
                ("instance", models.CharField(max_length=200)),
                ("launcher", models.CharField(default="local", max_length=16)),
                ("devices", models.JSONField(default=list)),
                ("model_keys", models.JSONField(default=list)),
                ("ram_gib", models.FloatField(default=0, verbose_name="RAM (GiB)")),
                ("free_ram_gib", models.FloatField(default=0, verbose_name="free RAM (GiB)")),
                ("last_seen_at", models.DateTimeField(null=True)),
                ("draining", models.BooleanField(default=False)),
                ("forgotten", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="WorkerToken",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("wtok",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=100)),
                ("token_hash", models.CharField(editable=False, max_length=64, unique=True)),
                ("revoked", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="Bucket",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("bucket",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[("folder", "Folder on the server"), ("s3", "S3-compatible bucket")],
                        default="s3",
                        max_length=16,
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        help_text="The bucket's name, or a folder's path from the home folder.", max_length=255
                    ),
                ),
                (
                    "endpoint",
                    models.CharField(blank=True, help_text="As the server reaches it. Empty for AWS.", max_length=500),
                ),
                (
                    "worker_endpoint",
                    models.CharField(blank=True, help_text="Where workers use another address.", max_length=500),
                ),
                (
                    "browser_endpoint",
                    models.CharField(blank=True, help_text="Where users use another address.", max_length=500),
                ),
                ("s3_region", models.CharField(default="us-east-1", max_length=64, verbose_name="S3 region")),
                ("access_key_id", models.CharField(blank=True, max_length=255)),
                ("encrypted_secret_key", models.TextField(blank=True, editable=False)),
                (
                    "team",
                    models.ForeignKey(
                        editable=False, null=True, on_delete=django.db.models.deletion.PROTECT, to="platform.team"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Checkpoint",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("ckpt",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("kind", models.CharField(max_length=16)),
                ("step", models.PositiveIntegerField()),
                ("stored_manifest", models.JSONField()),
                ("size", models.BigIntegerField()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("name", models.CharField(blank=True, max_length=200)),
                (
                    "purpose",
                    models.CharField(
                        blank=True,
                        choices=[("state", "State"), ("sampler", "Sampler"), ("external", "External")],
                        max_length=16,
                    ),
                ),
                ("is_automatic", models.BooleanField(default=False)),
                ("expires_at", models.DateTimeField(db_index=True, null=True)),
                ("metadata", models.JSONField(default=dict)),
                (
                    "attempt",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="checkpoints",
                        to="jobs.attempt",
                    ),
                ),
                (
                    "files_of",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.RESTRICT,
                        related_name="results_sharing",
                        to="jobs.checkpoint",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="ClientSession",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("session",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(blank=True, max_length=200)),
                ("metadata", models.JSONField(default=dict)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("finished_at", models.DateTimeField(null=True)),
                (
                    "created_by",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="client_sessions",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="client_sessions", to="platform.team"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Dataset",
            fields=[
                ("claim", models.CharField(blank=True, max_length=32)),
                ("claim_due_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("claim_count", models.PositiveIntegerField(default=0)),
                ("validating_since", models.DateTimeField(default=django.utils.timezone.now)),
                ("validation_progress", models.FloatField(default=0)),
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("data",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("validating", "Validating"),
                            ("ready", "Ready"),
                            ("invalid", "Invalid"),
                            ("deleted", "Deleted"),
                        ],
                        default="validating",
                        max_length=16,
                    ),
                ),
                ("size", models.BigIntegerField(null=True)),
                ("sha256", models.CharField(blank=True, max_length=64)),
                ("hub", models.JSONField(null=True)),
                ("options", models.JSONField(default=dict)),
                ("skip_bad_rows", models.BooleanField(default=False)),
                ("failure", models.TextField(blank=True)),
                ("idempotency_key", models.CharField(blank=True, max_length=255)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("expires_at", models.DateTimeField(db_index=True, null=True)),
                (
                    "copied_from",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="copies",
                        to="jobs.dataset",
                    ),
                ),
                (
                    "created_by",
                    models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to=settings.AUTH_USER_MODEL),
                ),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="datasets", to="platform.team"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Export",
            fields=[
                ("name", models.CharField(max_length=200)),
                ("idempotency_key", models.CharField(blank=True, max_length=255)),
                ("request_sha256", models.CharField(max_length=64)),
                ("spec_version", models.PositiveSmallIntegerField(default=1)),
                ("stored_spec", models.JSONField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("validating", "Validating"),
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("paused", "Paused"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="validating",
                        max_length=16,
                    ),
                ),
                ("phase", models.CharField(blank=True, max_length=32)),
                ("waiting_reason", models.TextField(blank=True)),
                ("not_before", models.DateTimeField(null=True)),
                ("failure_count", models.PositiveSmallIntegerField(default=0)),
                ("error", models.JSONField(null=True)),
                ("last_event", models.BigIntegerField(default=0)),
                ("is_tidy", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("started_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("export",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("ram_gib", models.FloatField()),
                ("progress", models.FloatField(default=0)),
                ("doing", models.TextField(blank=True)),
                ("difference", models.FloatField(null=True)),
                ("hub_url", models.CharField(blank=True, max_length=1000)),
                (
                    "base_weights",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="%(class)ss_based_on",
                        to="jobs.checkpoint",
                    ),
                ),
                (
                    "created_by",
                    models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to=settings.AUTH_USER_MODEL),
                ),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="%(class)ss", to="platform.team"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="export",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="%(class)ss", to="jobs.export"
            ),
        ),
        migrations.AddField(
            model_name="attempt",
            name="export",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="%(class)ss", to="jobs.export"
            ),
        ),
        migrations.CreateModel(
            name="Charge",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("attempt_id", models.CharField(max_length=32)),
                ("day", models.DateField(db_index=True)),
                ("gpu_hours", models.FloatField()),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="platform.team"
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "gpu_type",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.PROTECT, related_name="+", to="jobs.gputype"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Host",
            fields=[
                ("name", models.CharField(max_length=200)),
                ("idempotency_key", models.CharField(blank=True, max_length=255)),
                ("request_sha256", models.CharField(max_length=64)),
                ("spec_version", models.PositiveSmallIntegerField(default=1)),
                ("stored_spec", models.JSONField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("validating", "Validating"),
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("paused", "Paused"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="validating",
                        max_length=16,
                    ),
                ),
                ("phase", models.CharField(blank=True, max_length=32)),
                ("waiting_reason", models.TextField(blank=True)),
                ("not_before", models.DateTimeField(null=True)),
                ("failure_count", models.PositiveSmallIntegerField(default=0)),
                ("error", models.JSONField(null=True)),
                ("last_event", models.BigIntegerField(default=0)),
                ("is_tidy", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("started_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                ("gpus", models.PositiveSmallIntegerField()),
                (
                    "priority",
                    models.SmallIntegerField(
                        choices=[(-2, "Chat"), (-1, "Low"), (0, "Normal"), (1, "High")], default=0
                    ),
                ),
                ("preemptible", models.BooleanField(default=False)),
                (
                    "id",
                    models.CharField(
                        default=functools.partial(tuneyard.platform.tokens.new_id, *("host",), **{}),
                        editable=False,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("is_loaded", models.BooleanField(default=False)),
                ("used_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("version", models.BigIntegerField(default=0)),
                ("last_delivery", models.BigIntegerField(default=0)),
                (
                    "base_weights",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="%(class)ss_based_on",
                        to="jobs.checkpoint",
                    ),
                ),
                (
                    "created_by",
                    models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to=settings.AUTH_USER_MODEL),
                ),
                ("gpu_type", models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.gputype")),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="%(class)ss", to="platform.team"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="host",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="%(class)ss", to="jobs.host"
            ),
        ),
        migrations.AddField(
            model_name="attempt",
            name="host",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="%(class)ss", to="jobs.host"
            ),
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="run",
                        serialize=False,
                        to="jobs.job",
                    ),
                ),
                ("alias", models.CharField(db_index=True, max_length=255)),
                ("state_address", models.CharField(blank=True, max_length=255)),
                ("metadata", models.JSONField(default=dict)),
                ("stored_adapter", models.JSONField()),
                ("state_has_optimizer", models.BooleanField(default=False)),
                ("is_unsaved", models.BooleanField(default=False)),
                ("is_paused", models.BooleanField(default=False)),
                ("why_lost", models.TextField(blank=True)),
                ("call_count", models.BigIntegerField(default=0)),
                ("last_used_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.AddField(
            model_name="job",
            name="base_weights",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="%(class)ss_based_on",
                to="jobs.checkpoint",
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="created_by",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to=settings.AUTH_USER_MODEL),
        ),
        migrations.AddField(
            model_name="job",
            name="gpu_type",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.gputype"),
        ),
        migrations.AddField(
            model_name="job",
            name="start_adapter",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="jobs_continuing",
                to="jobs.checkpoint",
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="team",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="%(class)ss", to="platform.team"
            ),
        ),
        migrations.CreateModel(
            name="ExportSource",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("step", models.PositiveIntegerField()),
                ("is_result", models.BooleanField()),
                ("weight", models.FloatField()),
                (
                    "checkpoint",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="export_sources",
                        to="jobs.checkpoint",
                    ),
                ),
                (
                    "export",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="sources", to="jobs.export"
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="export_sources",
                        to="jobs.job",
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("number", models.BigIntegerField()),
                ("time", models.DateTimeField(default=django.utils.timezone.now)),
                ("type", models.CharField(max_length=32)),
                ("step", models.PositiveIntegerField(null=True)),
                ("data", models.JSONField()),
                (
                    "export",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="events",
                        to="jobs.export",
                    ),
                ),
                (
                    "host",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="events",
                        to="jobs.host",
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="events",
                        to="jobs.job",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="job",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="%(class)ss", to="jobs.job"
            ),
        ),
        migrations.AddField(
            model_name="attempt",
            name="job",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="%(class)ss", to="jobs.job"
            ),
        ),
        migrations.CreateModel(
            name="JobInput",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("for_evaluation", models.BooleanField(default=False)),
                ("options", models.JSONField()),
                ("skip_bad_rows", models.BooleanField()),
                (
                    "dataset",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="uses", to="jobs.dataset"
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="inputs", to="jobs.job"
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="MachineSample",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("number", models.PositiveIntegerField()),
                ("time", models.DateTimeField()),
                ("data", models.JSONField()),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="machine_samples",
                        to="jobs.job",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="MetadataPair",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=64)),
                ("value", models.CharField(blank=True, max_length=512)),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="metadata",
                        to="jobs.job",
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="ModelDescription",
            fields=[
                (
                    "version",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="description",
                        serialize=False,
                        to="jobs.modelversion",
                    ),
                ),
                ("archive", models.BinaryField()),
            ],
        ),
        migrations.AddConstraint(
            model_name="modelversion",
            constraint=models.UniqueConstraint(fields=("source", "name", "revision"), name="one_row_a_model_revision"),
        ),
        migrations.AddField(
            model_name="job",
            name="model",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.modelversion"),
        ),
        migrations.AddField(
            model_name="host",
            name="model",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.modelversion"),
        ),
        migrations.AddField(
            model_name="export",
            name="model",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.modelversion"),
        ),
        migrations.AddField(
            model_name="operation",
            name="host",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="operations",
                to="jobs.host",
            ),
        ),
        migrations.AddField(
            model_name="operation",
            name="team",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="operations",
                to="platform.team",
            ),
        ),
        migrations.AddField(
            model_name="piece",
            name="operation",
            field=models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="pieces", to="jobs.operation"
            ),
        ),
        migrations.AddField(
            model_name="reading",
            name="dataset",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="readings", to="jobs.dataset"
            ),
        ),
        migrations.AddField(
            model_name="jobinput",
            name="reading",
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, to="jobs.reading"),
        ),
        migrations.AddField(
            model_name="dataset",
            name="reading",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="jobs.reading"
            ),
        ),
        migrations.AddField(
            model_name="region",
            name="bucket",
            field=models.ForeignKey(
                blank=True,
                help_text="The region's own store, on which any team can make a storage.",
                limit_choices_to={"team": None},
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                to="jobs.bucket",
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="region",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.region"),
        ),
        migrations.AddField(
            model_name="host",
            name="region",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.region"),
        ),
        migrations.AddField(
            model_name="export",
            name="region",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.region"),
        ),
        migrations.AddField(
            model_name="rollout",
            name="job",
            field=models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="rollouts", to="jobs.job"
            ),
        ),
        migrations.AddField(
            model_name="sampler",
            name="session",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="samplers", to="jobs.clientsession"
            ),
        ),
        migrations.AddField(
            model_name="stepsummary",
            name="job",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="step_summaries",
                to="jobs.job",
            ),
        ),
        migrations.AddField(
            model_name="storage",
            name="bucket",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.bucket"),
        ),
        migrations.AddField(
            model_name="storage",
            name="region",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.region"),
        ),
        migrations.AddField(
            model_name="storage",
            name="team",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="storages", to="platform.team"
            ),
        ),
        migrations.AddField(
            model_name="operation",
            name="storage",
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.PROTECT, to="jobs.storage"),
        ),
        migrations.AddField(
            model_name="job",
            name="storage",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.storage"),
        ),
        migrations.AddField(
            model_name="host",
            name="storage",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.storage"),
        ),
        migrations.AddField(
            model_name="export",
            name="storage",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.storage"),
        ),
        migrations.AddField(
            model_name="discard",
            name="storage",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.storage"),
        ),
        migrations.AddField(
            model_name="dataset",
            name="storage",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.storage"),
        ),
        migrations.AddField(
            model_name="tokenization",
            name="reading",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="tokenizations", to="jobs.reading"
            ),
        ),
        migrations.AddField(
            model_name="jobinput",
            name="tokenization",
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, to="jobs.tokenization"),
        ),
        migrations.AddField(
            model_name="unorderedupload",
            name="storage",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.storage"),
        ),
        migrations.AddField(
            model_name="unorderedupload",
            name="team",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="unordered_uploads", to="platform.team"
            ),
        ),
        migrations.AddField(
            model_name="unorderedpart",
            name="upload",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="parts", to="jobs.unorderedupload"
            ),
        ),
        migrations.AddField(
            model_name="upload",
            name="storage",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.storage"),
        ),
        migrations.AddField(
            model_name="upload",
            name="team",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="uploads", to="platform.team"
            ),
        ),
        migrations.AddField(
            model_name="uploadpart",
            name="upload",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="parts", to="jobs.upload"
            ),
        ),
        migrations.AddField(
            model_name="webhook",
            name="team",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="webhooks", to="platform.team"
            ),
        ),
        migrations.AddField(
            model_name="webhookdelivery",
            name="webhook",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="deliveries",
                to="jobs.webhook",
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="region",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.region"),
        ),
        migrations.AddField(
            model_name="attempt",
            name="worker",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="attempts", to="jobs.worker"
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="token",
            field=models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="jobs.workertoken"),
        ),
        migrations.AddConstraint(
            model_name="charge",
            constraint=models.UniqueConstraint(fields=("attempt_id", "day"), name="one_charge_an_attempt_a_day"),
        ),
        migrations.AddField(
            model_name="run",
            name="attempt",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.PROTECT, related_name="runs", to="jobs.attempt"
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="state",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.RESTRICT,
                related_name="runs_resting_on",
                to="jobs.checkpoint",
            ),
        ),
        migrations.AddField(
            model_name="operation",
            name="run",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="operations", to="jobs.run"
            ),
        ),
        migrations.AddIndex(
            model_name="event",
            index=models.Index(
                condition=models.Q(("step", None)), fields=["job", "number"], name="events_besides_steps"
            ),
        ),
        migrations.AddConstraint(
            model_name="event",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("export", None), ("host", None), ("job__isnull", False)),
                    models.Q(("export__isnull", False), ("host", None), ("job", None)),
                    models.Q(("export", None), ("host__isnull", False), ("job", None)),
                    _connector="OR",
                ),
                name="one_owner_a_event",
            ),
        ),
        migrations.AddConstraint(
            model_name="event",
            constraint=models.UniqueConstraint(fields=("job", "number"), name="one_event_a_number"),
        ),
        migrations.AddConstraint(
            model_name="event",
            constraint=models.UniqueConstraint(
                condition=models.Q(("export__isnull", False)),
                fields=("export", "number"),
                name="one_export_event_a_number",
            ),
        ),
        migrations.AddConstraint(
            model_name="event",
            constraint=models.UniqueConstraint(
                condition=models.Q(("host__isnull", False)), fields=("host", "number"), name="one_host_event_a_number"
            ),
        ),
        migrations.AddConstraint(
            model_name="event",
            constraint=models.UniqueConstraint(
                condition=models.Q(("step__isnull", False)), fields=("job", "type", "step"), name="one_event_a_step"
            ),
        ),
        migrations.AddConstraint(
            model_name="checkpoint",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("export", None), ("host", None), ("job__isnull", False)),
                    models.Q(("export__isnull", False), ("host", None), ("job", None)),
                    models.Q(("export", None), ("host__isnull", False), ("job", None)),
                    _connector="OR",
                ),
                name="one_owner_a_checkpoint",
            ),
        ),
        migrations.AddConstraint(
            model_name="checkpoint",
            constraint=models.UniqueConstraint(fields=("attempt", "kind", "step"), name="one_commit_a_checkpoint"),
        ),
        migrations.AddConstraint(
            model_name="checkpoint",
            constraint=models.UniqueConstraint(
                condition=models.Q(("name", ""), _negated=True),
                fields=("job", "purpose", "name"),
                name="one_save_a_name",
            ),
        ),
        migrations.AddConstraint(
            model_name="machinesample",
            constraint=models.UniqueConstraint(fields=("job", "number"), name="one_machine_sample_a_number"),
        ),
        migrations.AddIndex(
            model_name="metadatapair",
            index=models.Index(fields=["key", "value"], name="jobs_metada_key_842ac7_idx"),
        ),
        migrations.AddConstraint(
            model_name="metadatapair",
            constraint=models.UniqueConstraint(fields=("job", "key"), name="one_metadata_value_a_key"),
        ),
        migrations.AddConstraint(
            model_name="piece",
            constraint=models.UniqueConstraint(fields=("operation", "number"), name="one_piece_a_number"),
        ),
        migrations.AddConstraint(
            model_name="rollout",
            constraint=models.UniqueConstraint(fields=("job", "step"), name="one_rollout_a_step"),
        ),
        migrations.AddConstraint(
            model_name="stepsummary",
            constraint=models.UniqueConstraint(fields=("job", "width", "first_step"), name="one_summary_a_bucket"),
        ),
        migrations.AddConstraint(
            model_name="storage",
            constraint=models.UniqueConstraint(fields=("team", "region", "name"), name="one_storage_a_name"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["team", "-created_at", "-id"], name="jobs_job_team_id_6cd73a_idx"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["status", "created_at"], name="jobs_job_status_277b31_idx"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(condition=models.Q(("is_tidy", False)), fields=["status"], name="untidy_jobs"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["team", "status", "-created_at", "-id"], name="jobs_by_status"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["team", "method", "-created_at", "-id"], name="jobs_by_method"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["team", "model", "-created_at", "-id"], name="jobs_by_model"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["team", "created_by", "-created_at", "-id"], name="jobs_by_created_by"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                models.F("team"),
                django.db.models.fields.json.KeyTextTransform("verdict", "evaluation"),
                models.OrderBy(models.F("created_at"), descending=True),
                models.OrderBy(models.F("id"), descending=True),
                name="jobs_by_verdict",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key", ""), _negated=True),
                fields=("team", "idempotency_key"),
                name="one_job_an_idempotency_key",
            ),
        ),
        migrations.AddIndex(
            model_name="host",
            index=models.Index(fields=["team", "-created_at", "-id"], name="jobs_host_team_id_59a14b_idx"),
        ),
        migrations.AddIndex(
            model_name="host",
            index=models.Index(fields=["status", "created_at"], name="jobs_host_status_f08236_idx"),
        ),
        migrations.AddIndex(
            model_name="host",
            index=models.Index(condition=models.Q(("is_tidy", False)), fields=["status"], name="untidy_hosts"),
        ),
        migrations.AddConstraint(
            model_name="host",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key", ""), _negated=True),
                fields=("team", "idempotency_key"),
                name="one_host_an_idempotency_key",
            ),
        ),
        migrations.AddIndex(
            model_name="export",
            index=models.Index(fields=["team", "-created_at", "-id"], name="jobs_export_team_id_a83441_idx"),
        ),
        migrations.AddIndex(
            model_name="export",
            index=models.Index(fields=["status", "created_at"], name="jobs_export_status_7dc71b_idx"),
        ),
        migrations.AddIndex(
            model_name="export",
            index=models.Index(condition=models.Q(("is_tidy", False)), fields=["status"], name="untidy_exports"),
        ),
        migrations.AddConstraint(
            model_name="export",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key", ""), _negated=True),
                fields=("team", "idempotency_key"),
                name="one_export_an_idempotency_key",
            ),
        ),
        migrations.AddIndex(
            model_name="dataset",
            index=models.Index(fields=["team", "-created_at"], name="jobs_datase_team_id_3a3d29_idx"),
        ),
        migrations.AddIndex(
            model_name="dataset",
            index=models.Index(fields=["status", "claim_due_at"], name="jobs_datase_status_7d9a87_idx"),
        ),
        migrations.AddConstraint(
            model_name="dataset",
            constraint=models.UniqueConstraint(
                condition=models.Q(
                    models.Q(("idempotency_key", ""), _negated=True), models.Q(("status", "deleted"), _negated=True)
                ),
                fields=("team", "idempotency_key"),
                name="one_dataset_an_idempotency_key",
            ),
        ),
        migrations.AddConstraint(
            model_name="uploadpart",
            constraint=models.UniqueConstraint(fields=("upload", "number"), name="one_row_a_part"),
        ),
        migrations.AddIndex(
            model_name="webhookdelivery",
            index=models.Index(fields=["webhook", "-created_at"], name="jobs_webhoo_webhook_2b65e4_idx"),
        ),
        migrations.AddIndex(
            model_name="webhookdelivery",
            index=models.Index(condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="due_deliveries"),
        ),
        migrations.AddIndex(
            model_name="attempt",
            index=models.Index(condition=models.Q(("ended_at", None)), fields=["worker"], name="live_attempts"),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("export", None), ("host", None), ("job__isnull", False)),
                    models.Q(("export__isnull", False), ("host", None), ("job", None)),
                    models.Q(("export", None), ("host__isnull", False), ("job", None)),
                    _connector="OR",
                ),
                name="one_owner_a_attempt",
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(
                condition=models.Q(("ended_at", None)), fields=("job",), name="one_live_attempt_a_job"
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(
                condition=models.Q(("ended_at", None)), fields=("export",), name="one_live_attempt_an_export"
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(
                condition=models.Q(("ended_at", None)), fields=("host",), name="one_live_attempt_a_host"
            ),
        ),
        migrations.AddIndex(
            model_name="operation",
            index=models.Index(
                condition=models.Q(("ended_at", None)), fields=["host", "place"], name="pending_on_a_host"
            ),
        ),
        migrations.AddIndex(
            model_name="operation",
            index=models.Index(condition=models.Q(("ended_at", None)), fields=["team"], name="pending_of_a_team"),
        ),
        migrations.AddConstraint(
            model_name="operation",
            constraint=models.UniqueConstraint(
                condition=models.Q(("key", ""), _negated=True), fields=("team", "key"), name="one_call_a_key"
            ),
        ),
    ]
