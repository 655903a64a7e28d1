"""Running one operator of ONNX Runtime's `com.microsoft` domain on torch's memory."""

import os
from collections.abc import Mapping
from typing import Any

# Its builds upload an event for each session unless this is set first, and each call is a session.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
import torch
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from torch import Tensor

ORT_VERSIONS = {"onnxruntime": onnxruntime.__version__}

_DOMAIN = "com.microsoft"
_SCHEMAS = {each.name: each for each in get_all_operator_schema() if each.domain == _DOMAIN}
_ELEMENTS = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.int32: TensorProto.INT32,
    torch.int8: TensorProto.INT8,
    torch.uint8: TensorProto.UINT8,
}
_FATAL = 4  # an error is raised, and need not be logged too


def operator_takes(operator: str, name: str) -> bool:
    """Return whether the installed release's operator has that input or attribute."""
    schema = _SCHEMAS[operator]
    return name in schema.attributes or any(each.name == name for each in schema.inputs)


def run_node(
    operator: str,
    inputs: Mapping[str, Tensor | None],
    outputs: Mapping[str, Tensor],
    **attributes: Any,
) -> None:
    """Fill the outputs, which are contiguous. Tensors and attributes go by the schema's names."""
    given = {name: each.contiguous() for name, each in inputs.items() if each is not None}
    places = [each.name for each in _SCHEMAS[operator].inputs]
    used = places[: max(map(places.index, given)) + 1]
    names = [name if name in given else "" for name in used]
    node = helper.make_node(operator, names, [*outputs], domain=_DOMAIN, **attributes)
    graph = helper.make_graph([node], operator, _described(given), _described(outputs))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = False  # so that its scratch memory is `malloc`'s
    options.log_severity_level = _FATAL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, given), (binding.bind_output, outputs)):
        for name, each in tensors.items():
            bind(name, "cpu", 0, _ELEMENTS[each.dtype], [*each.shape], each.data_ptr())
    session.run_with_iobinding(binding)


def joined_heads(operand: Tensor) -> Tensor:
    """Turn (batch, heads, tokens, dim) into the operators' (batch, tokens, heads * dim)."""
    return operand.transpose(1, 2).flatten(2)


def by_query_and_key(tensor: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
    """Expand the two axes of a bias or a mask that the operators do not broadcast."""
    return None if tensor is None else tensor.expand(-1, -1, q.shape[2], keys)


def _described(tensors: Mapping[str, Tensor]) -> list[Any]:
    return [
        helper.make_tensor_value_info(x, _ELEMENTS[y.dtype], y.shape) for x, y in tensors.items()
    ]
