"""The public proto: all that `buf breaking` compares under its FILE rules."""

import re

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from lockstep.protos import errors, inference_codec, inference_pb2, training_pb2
from lockstep.protos.inference_codec.errors import encode_error


def descriptor():
    return FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)


def listing(file=None):
    file = file or descriptor()
    found = {"file": [file.name, f"package {file.package}", file.syntax]}
    found["file"] += [f"{option.name} {value}" for option, value in file.options.ListFields()]
    for service in file.service:
        for call in service.method:
            found[f"service {service.name} {call.name}"] = [
                f"takes {'a stream of ' * call.client_streaming}{call.input_type}",
                f"returns {'a stream of ' * call.server_streaming}{call.output_type}",
            ]
    found |= _types("", file.message_type, file.enum_type)
    found[f"metadata {inference_codec.ADMITTED_KEY}"] = []
    for kind in errors.LockstepError.__subclasses__():
        if kind.__module__ == errors.__name__:
            code, _, trailers = encode_error(kind("x"))
            found[f"error {kind.__name__}"] = [code.name, *(f"trailer {k}" for k, _ in trailers)]
    return found


def training_listing():
    """It shares its package with inference.proto, so no name is in both."""
    found = listing(FileDescriptorProto.FromString(training_pb2.DESCRIPTOR.serialized_pb))
    return {"file training": found.pop("file"), **found}


def _types(prefix, messages, enums):
    found = {}
    for enum in enums:
        for value in enum.value:
            found[f"enum {prefix}{enum.name} {value.name}"] = [f"number {value.number}"]
    for message in messages:
        name = prefix + message.name
        found[f"message {name}"] = ["map entry"] * message.options.map_entry
        for field in message.field:
            kind = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            found[f"message {name} {field.name}"] = [
                f"number {field.number}",
                _label(message, field),
                f"{kind} {field.type_name}".rstrip(),
                f"in JSON {field.json_name or _camel_case(field.name)}",
            ]
        found |= _types(f"{name}.", message.nested_type, message.enum_type)
    return found


def _camel_case(name):
    return re.sub(r"_(.)", lambda found: found[1].upper(), name)


def _label(message, field):
    if field.label == FieldDescriptorProto.LABEL_REPEATED:
        return "repeated"
    if field.proto3_optional:
        return "optional"
    if field.HasField("oneof_index"):
        return f"in oneof {message.oneof_decl[field.oneof_index].name}"
    return "singular"
