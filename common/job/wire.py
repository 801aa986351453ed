"""A job's settings as protobuf, and back."""

from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue

from fedstride.proto import federation_pb2 as pb


def to_table(fields: Mapping[str, JsonValue]) -> pb.Table:
    return pb.Table(keys=fields, values=map(_to_value, fields.values()))


def from_table(table: pb.Table) -> dict[str, Any]:
    return dict(zip(table.keys, map(_from_value, table.values), strict=True))


def depth(value: JsonValue) -> int:
    if not isinstance(value, (dict, list)):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


def _to_value(value: JsonValue) -> pb.Value:
    match value:
        case bool():
            return pb.Value(flag=value)
        case int():
            return pb.Value(integer=value)
        case float():
            return pb.Value(real=value)
        case str():
            return pb.Value(text=value)
        case list():
            return pb.Value(list=pb.List(items=map(_to_value, value)))
        case dict():
            return pb.Value(table=to_table(value))
    return pb.Value()


def _from_value(value: pb.Value) -> Any:
    match kind := value.WhichOneof("kind"):
        case None:
            return None
        case "list":
            return [_from_value(item) for item in value.list.items]
        case "table":
            return from_table(value.table)
    return getattr(value, kind)
