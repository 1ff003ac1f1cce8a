import pytest
from django.forms.models import model_to_dict

from tuneyard.jobs.admin import BucketForm
from tuneyard.jobs.models import Bucket


def edited(bucket, **changes):
    return BucketForm(model_to_dict(bucket) | changes, instance=bucket)


@pytest.mark.parametrize("change", [{"name": "elsewhere"}, {"kind": "s3"}])
def test_a_bucket_with_storages_keeps_its_name_and_kind(ada, monkeypatch, change):
    monkeypatch.setattr("tuneyard.jobs.admin.check_bucket", lambda bucket, prefix: None)

    [error] = edited(ada.storage.bucket, **change).non_field_errors()

    assert "Add another bucket" in error


def test_its_other_settings_can_change_and_so_can_an_unused_buckets_name(ada):
    unused = Bucket.objects.create(kind="folder", name="spare")

    assert edited(ada.storage.bucket, access_key_id="new").errors == {}
    assert edited(unused, name="elsewhere").errors == {}
