"""What the Triton kernels claim on a device, for the harness."""

import torch
import triton

from attncheck.kernels.contract import Kernel, kernel
from attncheck.kernels.triton import hardware
from attncheck.kernels.triton.function import attention
from attncheck.kernels.triton.numbers import INTERPRETED
from attncheck.kernels.triton.variants import MAX_BACKWARD_DIM, MAX_HEAD_DIM, MAX_VALUE_DIM
from attncheck.reference.arithmetic import Arithmetic
from attncheck.reference.errors import Unavailable, brief
from attncheck.reference.fields import PAGINGS, VARLENS
from attncheck.reference.formats import DTYPES
from attncheck.reference.quantisation.record import Quantised
from attncheck.reference.tensors import DIFFERENTIABLE

_MASKS = ("attention_chunk", "bidirectional_ranges", "tree_mask", "block_mask")


def declared(device: torch.device) -> Kernel:
    if not INTERPRETED:
        if device.type != "cuda":
            raise Unavailable("needs a GPU, or TRITON_INTERPRET=1 for Triton's slow interpreter")
        try:
            triton.runtime.driver.active.get_current_target()  # this needs a C compiler
        except Exception as error:
            raise Unavailable(f"cannot start: {brief(error)}") from None
    found = hardware.of(device)
    dims = range(8, MAX_BACKWARD_DIM + 1)
    codes = ["int8", *(each for each in found.fp8_formats if each == "e4m3fn")]
    return kernel(
        attention,
        dtypes=DTYPES,
        head_dims=(*dims, MAX_VALUE_DIM, MAX_HEAD_DIM),
        value_dims=(*dims, MAX_VALUE_DIM),
        strides="any",
        gradients=DIFFERENTIABLE,
        lse_gradient=True,
        empty_lse=-torch.inf,
        deterministic=True,
        cuda_graphs=True,
        arithmetic=Arithmetic(
            fast_exp=False,
            fast_tanh=False,
            normalised_weights=False,
        ),
        accepts={
            "varlen": VARLENS,
            "paging": PAGINGS,
            "fp8": ("none", *found.fp8_formats),
            "fp8_operands": ("kv", "qkv"),
            "shared_kv": (False, True),
            "bias_dtype": ("input", *DTYPES),
            "rotary_dtype": ("fp32", "input"),
        },
        claims=[*_MASKS, "k_new", "rotary_cos"],
        padded_slots=True,
        quantised=[None, *(dict.fromkeys("kv", Quantised(each, tokens=1)) for each in codes)],
    )
