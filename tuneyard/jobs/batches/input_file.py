"""The file that a batch is made from. A fault in its lines refuses it, and one in a body fails that request alone."""

import json
from collections.abc import Iterable, Iterator

from tuneyard.common.errors import UserError
from tuneyard.jobs.batches.requests import Request
from tuneyard.spec.batch import MOST_REQUESTS, LineError, Route

_MOST_ERRORS = 20
_SHAPE = 'Write each line as {"custom_id": "…", "method": "POST", "url": "…", "body": {"model": "…", …}}.'


class BadFileError(UserError):
    def __init__(self, errors: list[LineError]) -> None:
        line = f"Line {errors[0].line}: " if errors[0].line else ""
        super().__init__(f"{line}{errors[0].message}", code=errors[0].code)
        self.errors = errors


def requests_in(lines: Iterable[bytes], route: Route, most_errors: int = _MOST_ERRORS) -> Iterator[Request]:
    errors: list[LineError] = []
    lines_by_id: dict[str, int] = {}
    model = None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            request = _read(line, route)
            if (earlier := lines_by_id.setdefault(request.custom_id, number)) != number:
                raise UserError(
                    f"Line {earlier} has the same custom_id. Give each its own.", code="duplicate_custom_id"
                )
            if request.body["model"] != (model := model or request.body["model"]):
                message = "A batch has one model, and the lines before this one name another. Split the file."
                raise UserError(message, code="mismatched_model")
        except UserError as error:
            errors.append(LineError(code=error.code, line=number, message=error.message))
        else:
            yield from [] if errors else [request]
        if len(lines_by_id) > MOST_REQUESTS:
            message = f"A batch has at most {MOST_REQUESTS:,} requests. Split the file."
            raise BadFileError([*errors, LineError(code="too_many_requests", line=number, message=message)])
        if len(errors) >= most_errors:
            break
    if errors or not model:
        raise BadFileError(errors or [LineError(code="empty_file", message=f"The file has no requests. {_SHAPE}")])


def _read(line: bytes, route: Route) -> Request:
    try:
        given = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError("This is not UTF-8 text. Save the file as UTF-8.", code="invalid_json_line") from None
    except (ValueError, RecursionError):
        raise UserError(f"This is not JSON. {_SHAPE}", code="invalid_json_line") from None
    match given:
        case {"custom_id": str(id), "method": "POST", "url": str(url), "body": {"model": str(model)} as body} if model:
            if url != route:
                raise UserError(f"The url is not the batch's endpoint, {route}. Make them agree.", code="invalid_url")
            return Request(id, body)
    raise UserError(f"This is not a request. {_SHAPE}", code="invalid_request")
