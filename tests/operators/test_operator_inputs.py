"""A stored case keeps its inputs, on every device. None of these digests may ever change."""

import hashlib

import pytest
import torch

from attncheck.properties.family import OPERATORS
from attncheck.reference.family import parse_case
from attncheck.reference.operators.simulation import Problem

DIGESTS = {
    "op=delta_rule seq=5 head_dim=8 heads_v=2 initial_state=true final_grad=true": "b6106e9eeace",
    "op=delta_rule seq=5 head_dim=8 dtype=fp32 gate=channel values=alike": "5a624656d266",
    "op=delta_rule seq=5 head_dim=8 dtype=fp16 decay=weak beta=mixed values=repeated": (
        "1eb27937437d"
    ),
    "op=delta_rule seq=5 head_dim=8 decay=strong beta=two values=one_key": "67fa3468f514",
    "op=delta_rule seq=5 head_dim=8 decay=total beta=one values=outliers": "ffa84841f09b",
    "op=delta_rule seq=5 head_dim=8 decay=none beta=zero values=tiny": "42d0fdbcade4",
    "op=delta_rule seq=5 head_dim=8 normalise=true values=tiny": "c8b8b9954b70",
    "op=delta_rule seq=5 head_dim=8 batch=3 pool=input padded_slots=true": "f6225eea6a45",
    "op=delta_rule seq=70,0 varlen=packed decay=resets normalise=true": "47466509bad8",
    "op=rope batch=2 batched_tables=true rotary_dim=8": "d42dcd85b253",
    "op=rope values=outliers table_dtype=input": "96d691219621",
    "op=rope values=tiny dtype=fp32": "87431de4851d",
    "op=rms_norm values=normal offset=1 weight_dtype=fp32": "e6b18cf7b9b4",
    "op=rms_norm values=outliers": "b31c00d854f1",
    "op=rms_norm values=offset": "ee2da8b968c6",
    "op=rms_norm values=tiny": "8e9a049914b3",
    "op=rms_norm values=large": "44a3e9f437f4",
    "op=rms_norm values=zero_rows": "ecc70bf35d30",
}


def digest(text, device):
    case = parse_case(text)
    problem = Problem.of(operator := OPERATORS[case.schema.op], case, device)
    given = operator.arguments(case, problem.inputs) | {
        f"d{x}": y for x, y in problem.upstream.items()
    }
    tensors = (given[name] for name in sorted(given) if isinstance(given[name], torch.Tensor))
    data = b"".join(each.cpu().double().contiguous().numpy().tobytes() for each in tensors)
    return hashlib.sha256(data).hexdigest()[:12]


@pytest.mark.parametrize("case", DIGESTS)
def test_the_inputs_are_as_stored(case, device):
    assert digest(case, device) == DIGESTS[case]
