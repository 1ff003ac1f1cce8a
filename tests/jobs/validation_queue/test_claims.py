from datetime import timedelta

import pytest
from django.db import DataError, IntegrityError, OperationalError
from django.utils import timezone

from tests.support.rest import chat_rows, jsonl
from tuneyard.jobs.datasets import readings
from tuneyard.jobs.datasets.validation import validate_dataset
from tuneyard.jobs.models import Dataset
from tuneyard.jobs.storage.stores.base import StoreError
from tuneyard.jobs.validation_queue import claims


def test_a_dead_tasks_claim_is_taken_over_and_its_owner_can_no_longer_write(ada):
    dataset = ada.post_file(jsonl(chat_rows()))
    dead = claims.Claim(Dataset, dataset)
    assert dead.take()
    assert ada.read(dataset)["status"] == "validating"

    claims.resend_overdue(timezone.now() + claims.CLAIM_LIFETIME + timedelta(seconds=1))

    assert not dead.row.exists()
    assert ada.read(dataset)["status"] == "ready"


def test_a_store_that_stays_away_for_an_hour_fails_the_dataset_with_its_reason(ada, monkeypatch):
    def away(*arguments):
        raise StoreError("The store is away.")

    dataset = ada.post_file(jsonl(chat_rows()))
    monkeypatch.setattr("tuneyard.jobs.storage.stores.folder.FolderStore.get_file", away)
    statuses = []
    for minutes in range(0, 70, 5):
        Dataset.objects.update(validating_since=timezone.now() - timedelta(minutes=minutes + 1))
        claims.resend_overdue(timezone.now() + timedelta(hours=len(statuses) + 1))
        statuses.append(ada.read(dataset)["status"])

    assert statuses == ["validating"] * 12 + ["invalid"] * 2
    assert [problem["message"] for problem in ada.read(dataset)["problems"]] == ["The store is away."]


def fail_reading(monkeypatch, error):
    def read(*arguments):
        raise error

    monkeypatch.setattr(readings, "read", read)


@pytest.mark.parametrize("refusal", [DataError, IntegrityError])
def test_a_value_that_the_database_refuses_ends_the_validation(ada, monkeypatch, refusal):
    fail_reading(monkeypatch, refusal)

    dataset = ada.read(ada.post_file(jsonl(chat_rows())))

    assert dataset["status"] == "invalid"
    assert refusal.__name__ in dataset["problems"][0]["message"]


@pytest.mark.django_db(transaction=True)
def test_a_database_that_was_away_costs_the_validation_no_try(ada, monkeypatch):
    dataset = ada.post_file(jsonl(chat_rows()))
    fail_reading(monkeypatch, OperationalError)

    with pytest.raises(OperationalError):
        validate_dataset(dataset)

    assert Dataset.objects.values_list("status", "claim_count").get() == ("validating", 0)
