import pytest

from tests.releases.answers import losses

THEN = {"jobs": [{"id": "a", "spec": {"rank": 8}, "url": "signed"}]}


def test_an_added_field_and_a_new_signature_are_no_loss():
    assert not list(losses(THEN, {"jobs": [{"id": "a", "spec": {"rank": 8, "alpha": 16}, "url": "again"}]}))


@pytest.mark.parametrize(
    ("jobs", "loss"),
    [
        ([{"id": "a", "spec": {"rank": 16}}], "/jobs/0/spec/rank was 8 and is 16"),
        ([{"id": "a", "spec": {}}], "/jobs/0/spec/rank is gone"),
        ([], f"/jobs was {THEN['jobs']} and is []"),
    ],
)
def test_a_changed_value_a_missing_field_and_a_missing_item_are(jobs, loss):
    assert list(losses(THEN, {"jobs": jobs})) == [loss]
