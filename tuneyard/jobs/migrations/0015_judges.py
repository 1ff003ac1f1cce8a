from typing import Any

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


def keep_drawing_as_before(apps: Any, editor: Any) -> None:
    """A job that is resumed goes on as it would have, whatever the defaults are now."""
    jobs = apps.get_model("jobs", "Job").objects
    for job in jobs.filter(method="grpo").only("stored_spec").iterator():
        job.stored_spec["grpo"] |= {"redraws": 0, "skip_solved": False}
        job.save(update_fields=["stored_spec"])


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0014_batches_and_distillations"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Judge",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.TextField()),
                ("encrypted_api_key", models.TextField(blank=True)),
                ("is_tuned", models.BooleanField(default=False)),
                (
                    "created_by",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="judges", to=settings.AUTH_USER_MODEL
                    ),
                ),
                (
                    "dataset",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, related_name="judges", to="jobs.dataset"
                    ),
                ),
                (
                    "generation",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="judges",
                        to="jobs.generation",
                    ),
                ),
                (
                    "job",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, related_name="judges", to="jobs.job"
                    ),
                ),
                (
                    "model",
                    models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, to="jobs.modelversion"),
                ),
                (
                    "weights",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="judges",
                        to="jobs.checkpoint",
                    ),
                ),
            ],
        ),
        migrations.RunPython(keep_drawing_as_before, migrations.RunPython.noop),
    ]
