"""The envelope's protobuf schema: a table, and the message class that is built from it."""

from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)

PACKAGE = "edgecommons.v1"

# Each field is `number name type`. `T?` is optional, `T[]` repeated, `T{}` a map from strings,
# and `T|` one of the message's alternatives.
MESSAGES = {
    "EdgeCommonsMessage": """
        1 header Header; 2 identity Identity; 3 tags EcValue{}; 4 content_type string;
        5 content_encoding string; 6 schema BodySchema;
        20 southbound_signal_update SouthboundSignalUpdate|; 21 state_update StateUpdate|;
        22 config_update ConfigUpdate|; 23 metric_update MetricUpdate|; 24 event EventMessage|;
        25 command CommandMessage|; 30 structured EcValue|; 31 opaque bytes|""",
    "Header": """
        1 name string; 2 version string; 3 timestamp_ms uint64; 4 uuid string;
        5 correlation_id string?; 6 reply_to string?""",
    "Identity": "1 hier HierEntry[]; 2 path string; 3 component string; 4 instance string",
    "HierEntry": "1 level string; 2 value string",
    "BodySchema": """
        1 name string; 2 version string; 3 content_type string; 4 descriptor_ref string;
        5 hash string""",
    "EcValue": """
        1 null_value NullValue|; 2 bool_value bool|; 3 int_value int64|; 4 uint_value uint64|;
        5 double_value double|; 6 string_value string|; 7 bytes_value bytes|;
        8 list_value EcList|; 9 map_value EcMap|""",
    "EcList": "1 values EcValue[]",
    "EcMap": "1 fields EcValue{}",
    "CommandMessage": """
        1 verb string; 2 payload EcValue; 3 ok bool?; 4 result EcValue; 5 error CommandError;
        100 extra EcValue{}""",
    "CommandError": "1 code string; 2 message string; 100 details EcValue{}",
    "EventMessage": """
        1 severity string; 2 type string; 3 message string?; 4 timestamp string;
        5 timestamp_ms uint64?; 6 context EcValue; 7 alarm bool?; 8 active bool?;
        100 extra EcValue{}""",
    "StateUpdate": """
        1 status string; 2 uptime_secs uint64?; 3 instances InstanceConnectivity[];
        100 extra EcValue{}""",
    "InstanceConnectivity": """
        1 instance string; 2 connected bool; 3 detail string?; 100 extra EcValue{}""",
    "ConfigUpdate": "1 config EcValue; 100 extra EcValue{}",
    "MetricUpdate": """
        1 namespace string; 2 metric_name string; 3 timestamp_ms uint64; 4 dimensions string{};
        5 values MetricValue[]; 6 large_fleet_workaround bool; 20 emf_projection EcValue;
        100 extra EcValue{}""",
    "MetricValue": "1 name string; 2 value double; 3 unit string; 4 storage_resolution uint32",
    "SouthboundSignalUpdate": "1 signal Signal; 2 samples Sample[]; 100 extra EcValue{}",
    "Signal": "1 id string; 2 name string; 3 address EcValue; 100 extra EcValue{}",
    "Sample": """
        1 value EcValue; 2 quality string; 3 quality_raw EcValue; 4 source_ts string?;
        5 source_ts_ms uint64?; 6 server_ts string?; 7 server_ts_ms uint64?; 100 extra EcValue{}""",
}


def _build() -> Any:
    file = FileDescriptorProto(name="envelope.proto", package=PACKAGE, syntax="proto3")
    file.enum_type.add(name="NullValue").value.add(name="NULL_VALUE", number=0)
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for entry in fields.split(";"):
            _add_field(message, *entry.split())
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    envelope = pool.FindMessageTypeByName(f"{PACKAGE}.EdgeCommonsMessage")
    return message_factory.GetMessageClass(envelope)


def _add_field(message: DescriptorProto, number: str, name: str, declared: str) -> None:
    field = message.field.add(number=int(number), name=name)
    kind = declared.rstrip("?[]{}|")
    match declared.removeprefix(kind):
        case "?":  # on the wire, an optional field is an alternative with no rivals
            field.oneof_index = len(message.oneof_decl)
            message.oneof_decl.add(name=f"_{name}")
        case "|":
            field.oneof_index = 0
            if not message.oneof_decl:
                message.oneof_decl.add(name="kind")
        case "[]":
            field.label = field.LABEL_REPEATED
        case "{}":
            field.label = field.LABEL_REPEATED
            entry = message.nested_type.add(name=f"{name.title()}Entry")
            entry.options.map_entry = True
            _add_field(entry, "1", "key", "string")
            _add_field(entry, "2", "value", kind)
            kind = entry.name
    if kind.islower():
        field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type_name = kind


Envelope = _build()
