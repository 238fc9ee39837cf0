"""What the standard says of an op: its signature, its defaults and its function body."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, cast

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TensorProto, helper
from onnx.defs import OpSchema

from sdgraph.base.dtypes import DType
from sdgraph.base.errors import FormatError, UnsupportedError
from sdgraph.serialization.onnx.converter_table import CONVERTERS, Converter
from sdgraph.serialization.onnx.file_reader import as_text
from sdgraph.serialization.onnx.import_values import Value, ValueList

#: A model of an earlier opset may use the ops that were already as they are in this one.
OLDEST_OPSET = 7
#: The last opset whose ops the converters were written for. A later op needs a function body.
NEWEST_OPSET = 29

#: The version of each domain. The standard's own domain is "".
Opsets = Mapping[str, int]


def domain_of(domain: str) -> str:
    """One spelling of a domain's name."""
    return "" if domain == "ai.onnx" else as_text(domain)


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """The opsets that a model or a function declares."""
    return {domain_of(entry.domain): entry.version for entry in imports}


def find_schema(node: NodeProto, opsets: Opsets) -> OpSchema | None:
    """The node's op, as it is in these opsets; or None if they do not have it."""
    domain = domain_of(node.domain)
    if not 0 < opsets.get(domain, 0) < 1 << 31:
        return None
    return _schema(as_text(node.op_type), opsets[domain], domain)


@lru_cache(1024)
def _schema(name: str, version: int, domain: str) -> OpSchema | None:
    try:
        schema = onnx.defs.get_schema(name, max(version, 0 if domain else OLDEST_OPSET), domain)
    except onnx.defs.SchemaError:
        return None
    return schema if schema.since_version <= version else None


def find_converter(schema: OpSchema) -> Converter | None:
    """The converter that was written for this version of the op."""
    known = schema.domain == "" and schema.since_version <= NEWEST_OPSET
    return CONVERTERS.get(schema.name) if known else None


def has_body(schema: OpSchema) -> bool:
    """Whether the standard defines the op in terms of others."""
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def default_attributes(schema: OpSchema) -> dict[str, AttributeProto]:
    """The attributes that have defaults."""
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    return {name: default for name, default in defaults.items() if default.type}


def function_body(
    schema: OpSchema, node: NodeProto, inputs: Sequence[Value | None], opsets: Opsets
) -> FunctionProto:
    """The standard's body for a node, whose attributes must not refer to a caller's."""
    dependent = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions = [*dependent, *schema.function_opset_versions]  # type: ignore[attr-defined]
    version = max((v for v in versions if v <= opsets[schema.domain]), default=min(versions))
    try:
        if version in dependent:
            types = [_type_proto(value).SerializeToString() for value in inputs]
            body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, node.SerializeToString(), types
            )
        else:
            body = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    except (RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise FormatError(str(error)) from None
    if not body:
        raise UnsupportedError("the standard has no function body for this form of it")
    return FunctionProto.FromString(body)


def check_node(schema: OpSchema, node: NodeProto, inputs: Sequence[Value | None]) -> None:
    """Raise `FormatError` unless the node has the inputs, outputs and attributes of its op."""
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise FormatError(f"it cannot have {len(inputs)} inputs")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise FormatError(f"it cannot have {len(node.output)} outputs")
    declared = schema.attributes
    given = {as_text(attribute.name): attribute.type for attribute in node.attribute}
    for name, kind in given.items():
        if name in declared and kind != (needed := cast(Any, declared[name].type)).value:
            raise FormatError(f"its attribute {name!r} must be of type {needed.name}")
        if name not in declared and not name.startswith("__"):  # those are for tools' notes
            raise FormatError(f"it has no attribute {name!r}")
    for name, attribute in declared.items():
        if attribute.required and name not in given:
            raise FormatError(f"its attribute {name!r} is missing")
    _check_types(schema, inputs)


def _check_types(schema: OpSchema, inputs: Sequence[Value | None]) -> None:
    formals = schema.inputs
    bound: dict[str, str] = {}
    for position, value in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if value is None:
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise FormatError(f"its input {formal.name!r} is missing")
            continue
        kind = "seq(" if isinstance(value, ValueList) else _type_name(value.dtype)
        if not any(allowed.removeprefix("optional(").startswith(kind) for allowed in formal.types):
            raise FormatError(f"its input {formal.name!r} cannot be a {kind.rstrip('(')}")
        if formal.is_homogeneous and bound.setdefault(formal.type_str, kind) != kind:
            raise FormatError(f"its inputs mix {bound[formal.type_str]} and {kind}")


@cache
def _type_name(dtype: DType) -> str:
    return f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


def _type_proto(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, ValueList):
        first = value.items[0] if value.items else None
        return helper.make_sequence_type_proto(_type_proto(first))
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), shape
    )
