from django.core.management import call_command

from tuneyard.jobs.models import GpuType


def test_the_migrations_match_the_models(db, capsys):
    call_command("makemigrations", "--check", "--dry-run")

    assert "No changes detected" in capsys.readouterr().out


def test_the_common_gpu_types_ship(db):
    shipped = dict(GpuType.objects.values_list("name", "memory_gib"))

    assert shipped == {"B200": 180, "H200": 141, "H100": 80, "A100": 80, "A40": 48, "CPU": 0}
