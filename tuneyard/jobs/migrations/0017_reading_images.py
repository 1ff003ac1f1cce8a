from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("jobs", "0016_notifications"),
    ]

    operations = [
        migrations.AddField(
            model_name="reading",
            name="images_sha256",
            field=models.CharField(default="", max_length=64),
        ),
        migrations.AddField(
            model_name="reading",
            name="images_size",
            field=models.BigIntegerField(default=0),
        ),
    ]
