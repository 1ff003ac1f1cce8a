from django.utils import timezone

from tuneyard.jobs.bootstrap import new_admin_key
from tuneyard.platform.models import ApiKey, User


def test_the_saved_key_is_replaced_only_once_it_has_stopped_working(ada):
    User.objects.update(is_superuser=True)
    first = new_admin_key("")
    assert new_admin_key(first) is None

    ApiKey.objects.update(revoked_at=timezone.now())

    assert new_admin_key(first) not in (None, first)
