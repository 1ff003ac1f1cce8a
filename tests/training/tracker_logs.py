"""Reads back what the trackers' own clients wrote in their offline modes."""

import json
import struct

BLOCK_BYTES, HEADER_BYTES = 32_768, 7


def wandb_records(folder):
    """A run's file is a LevelDB log: blocks of fragments, each with a checksum, a size and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, offset, record = path.read_bytes(), HEADER_BYTES, b""
        while offset + HEADER_BYTES <= len(data):
            if (left := -offset % BLOCK_BYTES) and left < HEADER_BYTES:
                offset += left
                continue
            _, size, kind = struct.unpack_from("<IHB", data, offset)
            offset += HEADER_BYTES + size
            record += data[offset - size : offset]
            if kind in (1, 4):
                yield Record.FromString(record)
                record = b""


def wandb_values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def swanlab_records(folder):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    for path in sorted(folder.glob("run-*/*.swanlab"), key=lambda path: path.stat().st_mtime_ns):
        reader = DataStoreReader()
        reader.open(path)
        yield from map(Record.FromString, reader)
        reader.close()


def of_kind(records, kind):
    return [getattr(record, kind) for record in records if record.HasField(kind)]
