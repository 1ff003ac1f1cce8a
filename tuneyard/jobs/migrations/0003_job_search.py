"""An index for searching job names. SQLite has no such kind, and reads the team's jobs."""

from typing import Any

from django.db import migrations


def add_index(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute("CREATE EXTENSION IF NOT EXISTS pg_trgm")
        # The expression is the one that Django writes for `icontains`.
        schema_editor.execute(
            "CREATE INDEX IF NOT EXISTS jobs_by_name ON jobs_job USING gin (UPPER(name::text) gin_trgm_ops)"
        )


class Migration(migrations.Migration):
    dependencies = [("jobs", "0002_gpu_types")]
    operations = [migrations.RunPython(add_index, migrations.RunPython.noop)]
