"""A job's metrics as a TensorBoard event file, written from its events whenever it is asked for."""

import struct
from collections.abc import Iterator
from itertools import islice

import google_crc32c
import numpy

from tuneyard.jobs.history import events
from tuneyard.jobs.models import Job

_RECORDS_A_CHUNK = 1000


def file_name(job: Job) -> str:
    """TensorBoard reads only files that have `tfevents` in their names."""
    return f"events.out.tfevents.{int(job.created_at.timestamp())}.{job.id}"


def event_file(job: Job) -> Iterator[bytes]:
    records = map(_record, _events(job))
    while chunk := b"".join(islice(records, _RECORDS_A_CHUNK)):
        yield chunk


def _events(job: Job) -> Iterator[bytes]:
    """Each is an Event of TensorFlow's event.proto."""
    # From this version on, a step that goes back does not make TensorBoard drop what it has read.
    yield _head(job.created_at.timestamp(), 0) + _field(3, b"brain.Event:2")
    for metrics in events.every_step(job):
        yield _head(metrics.pop("time"), metrics.pop("step")) + _scalars(metrics)
    for score in list(events.scores(job)):
        value = {f"evaluation/{score.data['metric']}": score.data["value"]}
        yield _head(score.time.timestamp(), score.data["step"]) + _scalars(value)


def _head(wall_time: float, step: int) -> bytes:
    return b"\x09" + struct.pack("<d", wall_time) + b"\x10" + _varint(step)


def _scalars(metrics: dict[str, float]) -> bytes:
    with numpy.errstate(over="ignore"):
        values = [_field(1, tag.encode()) + b"\x15" + numpy.array(n, "<f4").tobytes() for tag, n in metrics.items()]
    return _field(5, b"".join(_field(1, value) for value in values))


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _record(event: bytes) -> bytes:
    """As a TFRecord file frames it."""
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
