"""Queries whose SQL is built once, for requests that come hundreds of times a second.

Django takes several times longer to build a query than the database takes to answer it. Anywhere else, use the ORM.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, Generic, TypeVar

from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.db.models import Field, Model, QuerySet

Row = TypeVar("Row", bound=Model)

_KEY = "the key of the lookup"


class Lookup(Generic[Row]):
    """`build` makes a queryset from a text key. It must have no `select_related`, and no other value that varies."""

    def __init__(self, build: Callable[[str], QuerySet[Row]]) -> None:
        self._build = build

    @cached_property
    def _compiled(self) -> tuple[type[Row], str, Sequence[Any]]:
        rows = self._build(_KEY)
        return rows.model, *rows.query.sql_with_params()

    def all(self, key: str = "") -> list[Row]:
        model, sql, parameters = self._compiled
        return list(model._base_manager.raw(sql, [key if value == _KEY else value for value in parameters]))

    def first(self, key: str = "") -> Row | None:
        return next(iter(self.all(key)), None)

    def get(self, key: str) -> Row:
        if (row := self.first(key)) is None:
            model = self._compiled[0]
            raise model.DoesNotExist(f"There is no {model.__name__} {key}.")  # type: ignore[attr-defined]
        return row


def update(model: type[Model], where: dict[str, Any], **values: Any) -> int:
    """`model.objects.filter(**where).update(**values)`, for plain values and no None in `where`."""
    sql, fields = _update_statement(model, tuple(values), tuple(where))
    return _execute(sql, fields, [*values.values(), *where.values()])


def insert(rows: Sequence[Model]) -> None:
    """`bulk_create`, for a model whose key the database gives. The rows may be left without theirs."""
    if len(rows) == 1:
        sql, fields = _insert_statement(type(rows[0]))
        _execute(sql, fields, [getattr(rows[0], field.attname) for field in fields])
    elif rows:
        type(rows[0])._base_manager.bulk_create(rows)


def _execute(sql: str, fields: list[Field], values: list[Any]) -> int:
    database = connections[DEFAULT_DB_ALIAS]
    with database.cursor() as cursor:
        cursor.execute(
            sql, [field.get_db_prep_save(value, database) for field, value in zip(fields, values, strict=True)]
        )
        return cursor.rowcount


@cache
def _update_statement(model: type[Model], names: tuple[str, ...], where: tuple[str, ...]) -> tuple[str, list[Field]]:
    by_name = {field.name: field for field in model._meta.concrete_fields}
    fields = [by_name[name] for name in (*names, *where)]
    terms = [f"{_quoted(field.column)} = %s" for field in fields]
    changes, conditions = ", ".join(terms[: len(names)]), " AND ".join(terms[len(names) :])
    return f"UPDATE {_quoted(model._meta.db_table)} SET {changes} WHERE {conditions}", fields


@cache
def _insert_statement(model: type[Model]) -> tuple[str, list[Field]]:
    fields = [field for field in model._meta.concrete_fields if not field.primary_key]
    columns, marks = ", ".join(_quoted(field.column) for field in fields), ", ".join("%s" for _ in fields)
    return f"INSERT INTO {_quoted(model._meta.db_table)} ({columns}) VALUES ({marks})", fields


def _quoted(name: str | None) -> str:
    return connection.ops.quote_name(str(name))
