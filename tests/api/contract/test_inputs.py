from tests.api.contract.schema import current_schema


def whole_numbers(part, components, place):
    if isinstance(part, list):
        for item in part:
            yield from whole_numbers(item, components, place)
    elif isinstance(part, dict):
        if part.get("type") == "integer":
            yield place, part
        if isinstance(name := part.get("$ref"), str):
            yield from whole_numbers(components[name.rpartition("/")[2]], components, name.rpartition("/")[2])
        for key, item in part.items():
            yield from whole_numbers(item, components, f"{place}.{key}")


def test_every_whole_number_in_a_body_fits_the_database():
    """JSON's have no limit, and Python's overflow a float or a column only where they are used."""
    schema = current_schema()
    bodies = [operation.get("requestBody") for path in schema["paths"].values() for operation in path.values()]

    numbers = dict(whole_numbers(bodies, schema["components"]["schemas"], "body"))

    assert "NewUpload.properties.size" in numbers
    for place, number in numbers.items():
        assert number.get("maximum", number.get("exclusiveMaximum", 2**64)) <= 2**63, place
        assert number.get("minimum", number.get("exclusiveMinimum", -(2**64))) >= -(2**63), place
