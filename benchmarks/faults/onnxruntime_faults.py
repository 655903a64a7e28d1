"""The faults that attncheck finds in ONNX Runtime on a CPU. See showing.py for how to run it."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
import torch
from onnx import helper
from showing import band, error, exact, fault, main, qkv


def run(operator, inputs, outputs, **attributes):
    """The first output. `inputs` has them in the schema's order, with None for any left out."""
    names = ["" if each is None else f"input_{n}" for n, each in enumerate(inputs)]
    arrays = {name: x.contiguous().numpy() for name, x in zip(names, inputs, strict=True) if name}
    given = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    node = helper.make_node(operator, names, outputs, domain="com.microsoft", **attributes)
    results = [helper.make_empty_tensor_value_info(each) for each in outputs]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], operator, given, results)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, arrays)[0])


def operands(queries, keys, dtype=torch.float32):
    return [each.cpu() for each in qkv(queries, keys, dtype=dtype)]


def gqa(q, k, v, **attributes):
    """One causal head. The keys before the queries' are its past."""
    past, total = k.shape[2] - q.shape[2], torch.tensor(k.shape[2], dtype=torch.int32)
    new = q[0], k[0, :, past:], v[0, :, past:]
    inputs = [*new, k[:, :, :past], v[:, :, :past], total[None] - 1, total]
    outputs = ["output", "present_key", "present_value"]
    return run("GroupQueryAttention", inputs, outputs, num_heads=1, kv_num_heads=1, **attributes)


def mha(q, k, v, **attributes):
    return run("MultiHeadAttention", [q[0], k[0], v[0]], ["output"], num_heads=1, **attributes)


@fault(control=1e-6, trigger=0.0, of=(gqa, mha))
def scale_of_0_is_the_default(attend, scale):
    q, k, v = operands(1, 8)
    return error(attend(q, k, v, scale=scale), exact(q, k, v, scale, band(q, k)))


if __name__ == "__main__":
    main(f"onnxruntime {onnxruntime.__version__}")
