from typing import Any

from django.db import migrations

MEMORY_GIB = {"B200": 180, "H200": 141, "H100": 80, "A100": 80, "A40": 48, "CPU": 0}


def add_gpu_types(apps: Any, schema_editor: Any) -> None:
    gpu_type = apps.get_model("jobs", "GpuType")
    gpu_type.objects.bulk_create(gpu_type(name=name, memory_gib=size) for name, size in MEMORY_GIB.items())


class Migration(migrations.Migration):
    dependencies = [("jobs", "0001_initial")]
    operations = [migrations.RunPython(add_gpu_types, migrations.RunPython.noop)]
