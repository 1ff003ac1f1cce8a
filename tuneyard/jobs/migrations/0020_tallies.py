import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0019_machines"),
        ("platform", "0005_mlflow_key"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Tally",
            fields=[
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("sums", models.JSONField()),
                ("counted_at", models.DateTimeField()),
            ],
        ),
        migrations.AlterField(
            model_name="charge",
            name="team",
            field=models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="platform.team"
            ),
        ),
        migrations.AddIndex(
            model_name="charge",
            index=models.Index(fields=["team", "day"], name="jobs_charge_team_id_e88a78_idx"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("status", "succeeded")),
                fields=["gpu_type", "method", "-created_at"],
                name="jobs_alike",
            ),
        ),
    ]
