"""Requests for one operation: schemathesis's own, made to name real things, and awkward variants of those."""

import random

import hypothesis
from schemathesis import GenerationMode

# What PostgreSQL or Python cannot hold, though JSON and the schema allow it.
UNSTORABLE = ["a\0b", "a\ud800b"]
TEXTS = [*UNSTORABLE, "", "no/such", "é" * 300]
NUMBERS = [2**31, 2**63, 10**400, 5e-324, float("nan")]


def covering(operation, seed, most):
    """Each field at, within and past its limits. A draw of them, where there are more than `most` of a kind."""
    for mode in GenerationMode:
        config = operation.schema.config.generation
        cases = list(operation.schema.iter_coverage_cases(operation, generation_modes=[mode], generation_config=config))
        # The others try methods that the route lacks, of which the schema says nothing.
        cases = [case for case in cases if case.method.upper() == operation.method.upper()]
        yield from cases if len(cases) <= most else random.Random(seed).sample(cases, most)


def drawn(operation, seed, count):
    """At random, both fitting the schema and breaking it."""
    cases = []
    for mode in GenerationMode:

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=count,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(mode))
        def draw(case):
            cases.append(case)

        draw()
    return cases


def grounded(value, real, key=None):
    """With `real[KEY]` in place of the text under each such key. Made-up names would all end in a 404."""
    if isinstance(value, dict):
        return {name: grounded(item, real, name) for name, item in value.items()}
    if isinstance(value, list):
        return [grounded(item, real, key) for item in value]
    return real.get(key, value) if isinstance(value, str) else value


def awkward_variants(value, seen, place=()):
    """Copies with one value or key replaced, for each place that is not yet in `seen`."""
    if isinstance(value, dict):
        # Members of a union are told apart by their type.
        place += (str(value.get("type", "")),)
        for key, item in value.items():
            yield from (value | {key: variant} for variant in awkward_variants(item, seen, (*place, key)))
        if _is_new((*place, "a key"), seen):
            yield from (value | {key: "x"} for key in UNSTORABLE)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            for variant in awkward_variants(item, seen, place):
                yield [*value[:index], variant, *value[index + 1 :]]
    elif type(value) in (str, int, float) and _is_new((*place, type(value) is str), seen):
        yield from TEXTS if isinstance(value, str) else NUMBERS


def _is_new(place, seen):
    is_new = place not in seen
    seen.add(place)
    return is_new
