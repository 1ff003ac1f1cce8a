import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0018_dataset_imports"),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="attempt",
            name="one_live_attempt_a_job",
        ),
        migrations.RemoveConstraint(
            model_name="machinesample",
            name="one_machine_sample_a_number",
        ),
        migrations.AddField(
            model_name="attempt",
            name="contact",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="attempt",
            name="leader",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="followers", to="jobs.attempt"
            ),
        ),
        migrations.AddField(
            model_name="attempt",
            name="machine",
            field=models.PositiveSmallIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="attempt",
            name="machines",
            field=models.PositiveSmallIntegerField(default=1),
        ),
        migrations.AddField(
            model_name="attempt",
            name="stored_parts",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="generation",
            name="machines",
            field=models.PositiveSmallIntegerField(default=1),
        ),
        migrations.AddField(
            model_name="host",
            name="machines",
            field=models.PositiveSmallIntegerField(default=1),
        ),
        migrations.AddField(
            model_name="job",
            name="machines",
            field=models.PositiveSmallIntegerField(default=1),
        ),
        migrations.AddField(
            model_name="machinesample",
            name="machine",
            field=models.PositiveSmallIntegerField(default=1),
        ),
        migrations.AddField(
            model_name="quota",
            name="default_max_hours",
            field=models.FloatField(blank=True, null=True, verbose_name="a job's default time limit, in hours"),
        ),
        migrations.AddField(
            model_name="worker",
            name="network",
            field=models.CharField(blank=True, max_length=200),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(
                condition=models.Q(("ended_at", None)), fields=("job", "machine"), name="one_live_attempt_a_job"
            ),
        ),
        migrations.AddConstraint(
            model_name="machinesample",
            constraint=models.UniqueConstraint(fields=("job", "machine", "number"), name="one_machine_sample_a_number"),
        ),
    ]
