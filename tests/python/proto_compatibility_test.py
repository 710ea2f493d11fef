"""The protocol still has all that proto/released.binpb has, which is the last release's."""

import subprocess
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

PROTO = Path(__file__).parents[2] / "proto"


def promises_of(scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield f"{scope}.{enum.name}.{value.name} = {value.number}"
    for message in messages:
        name = f"{scope}.{message.name}"
        yield name
        for field in message.field:
            in_oneof = field.HasField("oneof_index")
            oneof = message.oneof_decl[field.oneof_index].name if in_oneof else ""
            kind = f"label {field.label}, type {field.type_name or field.type}, oneof '{oneof}'"
            yield f"{name}.{field.name} = {field.number} ({kind})"
        yield from promises_of(name, message.nested_type, message.enum_type)


def promises(descriptors):
    """Returns a line for each thing that a generated stub, or a stored file, relies on."""
    lines = set()
    for file in descriptors.file:
        lines.update(promises_of(f"{file.name}: {file.package}", file.message_type, file.enum_type))
        for service in file.service:
            for method in service.method:
                streams = method.client_streaming, method.server_streaming
                types = f"{method.input_type} -> {method.output_type}, streams {streams}"
                lines.add(f"{file.package}.{service.name}/{method.name} ({types})")
    return lines


def released():
    return FileDescriptorSet.FromString((PROTO / "released.binpb").read_bytes())


def test_nothing_released_is_gone_or_changed(tmp_path):
    files = [path.relative_to(PROTO) for path in PROTO.glob("embedshard/**/*.proto")]
    subprocess.run(["protoc", "-o", tmp_path / "now", *files], cwd=PROTO, check=True)
    now = FileDescriptorSet.FromString((tmp_path / "now").read_bytes())
    assert sorted(promises(released()) - promises(now)) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file.service[0].method.pop(),
        lambda file: file.message_type[1].field.pop(),
        lambda file: setattr(file.message_type[1].field[0], "number", 999),
        lambda file: setattr(file.message_type[1].field[0], "name", "renamed"),
        lambda file: setattr(file.message_type[1].field[0], "type", 1),
    ],
)
def test_a_breaking_change_is_noticed(change):
    changed = released()
    change(next(file for file in changed.file if file.name.endswith("/shard.proto")))
    assert len(promises(released()) - promises(changed)) == 1
