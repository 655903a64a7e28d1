"""The faults that attncheck finds in PyTorch's SDPA, each shown with torch alone.

The script runs each in a process of its own and says whether it shows. Given a name, it runs that
one. The comparison is with the math backend in float64. Those in UNSAFE fault the GPU itself, so
they run only when named.
"""

import contextlib
import subprocess
import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
CUDNN = SDPBackend.CUDNN_ATTENTION
FAULTS = {}
UNSAFE = {"cudnn_bias_broadcast_along_keys"}


def fault(function):
    FAULTS[function.__name__] = function
    return function


def qkv(queries, keys, dim=64, *, batch=1, heads=1, device="cuda"):
    shapes = ((batch, heads, length, dim) for length in (queries, keys, keys))
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]


def attend(backend, tensors, gradients, dout, options):
    tensors = {
        name: each.detach().requires_grad_(name in gradients) for name, each in tensors.items()
    }
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(*tensors.values(), **options)
    if gradients:
        out.backward(torch.ones_like(out) if dout is None else dout.to(out.dtype))
    return {"out": out.detach(), **{f"d{name}": tensors[name].grad for name in gradients}}


def compare(backend, q, k, v, mask=None, *, gradients=(), dout=None, **options):
    """The results that are off by more than a tenth of their largest value, with the errors."""
    tensors = {"q": q, "k": k, "v": v} | ({} if mask is None else {"bias": mask})
    exact = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    exact_options = dict(options)
    if mask is not None and exact_options.pop("is_causal", False):  # math takes only one of them
        future = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1)
        exact["bias"] = exact["bias"] + future.to(q.device)
    expected = attend(SDPBackend.MATH, exact, gradients, dout, exact_options)
    # Freed blocks hold NaN, so that a result that is never written shows.
    freed = [
        torch.full((2**bit,), torch.nan, device=q.device) for bit in range(7, 19) for _ in "abcd"
    ]
    del freed
    got = attend(backend, tensors, gradients, dout, options)
    errors = {name: (got[name] - each).abs().max().item() for name, each in expected.items()}
    return {name: e for name, e in errors.items() if not e <= 0.1 * expected[name].abs().max()}


@fault
def cudnn_low_scores_give_nan_gradients():
    q, k, v = qkv(886, 64, 128)
    return compare(CUDNN, q + 4, k - 4, v, gradients=("q", "k", "v"))


@fault
def cudnn_one_query_with_low_scores_gives_nan_gradients():
    q, k, v = qkv(1, 128)
    return compare(CUDNN, q + 4, k - 4, v, gradients=("q", "k", "v"))


@fault
def efficient_head_stride_0_loses_the_causal_mask():
    q, k, v = qkv(65, 300, heads=4)
    v[:, :, 65:] += 10  # keys that no query may see
    return compare(EFFICIENT, q, k[:, :1].expand_as(k), v[:, :1].expand_as(v), is_causal=True)


@fault
def efficient_head_stride_0_with_one_query():
    q, k, v = qkv(1, 8, heads=4)
    return compare(EFFICIENT, q, k[:, :1].expand_as(k), v[:, :1].expand_as(v), is_causal=True)


@fault
def efficient_head_stride_0_misreads_the_bias():
    q, k, v = qkv(65, 64, heads=2)
    # It reads 64 heads further on. They exist here, so that the read stays inside the tensor.
    bias = (4 * torch.randn(1, 80, 65, 64)).to(q)[:, :2]
    return compare(EFFICIENT, q, k[:, :1].expand_as(k), v[:, :1].expand_as(v), bias)


@fault
def flash_scale_of_0_or_less():
    return compare(FLASH, *qkv(8, 8), is_causal=True, scale=-0.125)


@fault
def cudnn_scale_of_0_or_less():
    return compare(CUDNN, *qkv(8, 8), is_causal=True, scale=-0.125)


@fault
def cpu_flash_scale_of_0_or_less():
    return compare(FLASH, *qkv(8, 8, device="cpu"), is_causal=True, scale=-0.125)


@fault
def cpu_flash_accumulates_gradients_in_16_bits():
    return compare(FLASH, *qkv(262144, 4, 8, device="cpu"), gradients=("v",))


@fault
def efficient_causal_dbias_is_not_written():
    q, k, v = qkv(16, 256)
    bias = torch.randn(1, 1, 16, 256).to(q)
    return compare(EFFICIENT, q, k, v, bias, gradients=("q", "k", "v", "bias"), is_causal=True)


@fault
def cudnn_masked_rows_attend_anyway():
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool, device="cuda").tril(-1)
    return compare(CUDNN, *qkv(8, 8), mask)


@fault
def cudnn_rows_hidden_by_a_bias_give_nan_gradients():
    q, k, v = qkv(1, 2, 8)
    bias = torch.tensor([[[[-torch.inf, 0.5]]]]).to(q)
    return compare(CUDNN, q, k, v, bias, gradients=("q", "k", "v"), is_causal=True)


@fault
def efficient_bias_broadcast_along_keys():
    q, k, v = qkv(8, 8)
    return compare(EFFICIENT, q, k, v, torch.randn(1, 1, 8, 1).to(q))


@fault
def cudnn_bias_broadcast_along_keys():
    q, k, v = qkv(58, 58, 128, batch=3, heads=3)
    return compare(CUDNN, q, k, v, torch.randn(3, 3, 58, 1).to(q), gradients=("q", "k", "v"))


@fault
def cudnn_query_head_stride_0_with_another_value_dim():
    q, k, _ = qkv(54, 54, 8, batch=2, heads=3)
    return compare(CUDNN, q[:, :1].expand_as(q), k, qkv(54, 54, 128, batch=2, heads=3)[2])


@fault
def cudnn_crashes_when_that_call_is_repeated():
    with contextlib.suppress(RuntimeError):
        cudnn_query_head_stride_0_with_another_value_dim()
    return cudnn_query_head_stride_0_with_another_value_dim()


@fault
def cudnn_keeps_the_strides_of_an_earlier_dout():
    q, k, v = qkv(255, 255, batch=2, heads=3)
    dout, options = torch.randn_like(q), {"gradients": ("q", "k", "v")}
    assert not compare(CUDNN, q, k, v, dout=dout[:, :1].expand_as(dout), **options)
    return compare(CUDNN, q, k, v, dout=dout, **options)


@fault
def efficient_65536_sequences_with_dbias():
    q, k, v = qkv(1, 8, 8, batch=65536)
    bias = torch.randn(65536, 1, 1, 8).to(q)
    return compare(EFFICIENT, q, k, v, bias, gradients=("q", "k", "v", "bias"))


@fault
def efficient_65536_sequences_with_stride_0():
    q, k, v = qkv(1, 2, 8, batch=65536, heads=2)
    return compare(EFFICIENT, q[:, :1].expand_as(q), k, v, gradients=("q", "k", "v"))


@fault
def flash_writes_past_its_lse():
    """Torch rounds allocations up to 512 bytes, so the write stays in the tensor's own block."""
    q, k, v = qkv(1, 2048)
    freed = [torch.full((128,), 7.0, device="cuda") for _ in range(64)]
    blocks = {each.data_ptr() for each in freed}
    del freed
    lse = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[1]
    if (address := lse.data_ptr()) not in blocks:
        raise RuntimeError("the LSE is in none of the blocks that were prepared")
    del lse
    again = [torch.empty(128, device="cuda") for _ in range(64)]
    changed = (next(x for x in again if x.data_ptr() == address)[1:] != 7).sum().item()
    return changed and f"{changed} floats after an LSE of one float were overwritten"


@fault
def flash_65536_sequences():
    return compare(FLASH, *qkv(1, 2, 8, batch=65536))


@fault
def flash_65536_heads():
    return compare(FLASH, *qkv(1, 2, 8, heads=65536))


@fault
def efficient_65536_heads():
    return compare(EFFICIENT, *qkv(1, 2, 8, heads=65536))


@fault
def cudnn_dropout_repeats_two_rows_on():
    found = {}
    for name, mask in (("no mask", None), ("mask", torch.ones(64, 64, device="cuda").bool())):
        q, k, _ = qkv(64, 64, heads=2)
        v = torch.eye(64).to(q).expand_as(q).contiguous()  # out is then the weights
        with sdpa_kernel(CUDNN):
            kept = scaled_dot_product_attention(q * 0, k, v, mask, dropout_p=0.5) != 0
        if (alike := (kept[:, :, 0::4] == kept[:, :, 2::4]).float().mean().item()) > 0.75:
            found[name] = f"rows 4n and 4n + 2 agree in {alike:.0%} of their weights"
    return found


@fault
def cudnn_mask_is_a_finite_bias():
    q, k, v = qkv(2, 2)
    q[:], k[:, :, 1] = 16, 1024  # the hidden key scores 131,072
    return compare(CUDNN, q, k, v, torch.tensor([[True, False]] * 2, device="cuda"))


def far_apart(heads, stride, queries=1):
    """Q, K and V with that head stride. Offsets that wrap still fall inside their memory."""
    memory = torch.full((2**31 + heads * stride,), torch.nan, device="cuda", dtype=torch.bfloat16)
    tensors = qkv(queries, queries, heads=heads)
    return [
        memory.as_strided(x.shape, (x.stride(0), stride, 64, 1), 2**31 + n * 2**12).copy_(x)
        for n, x in enumerate(tensors)
    ]


@fault
def flash_backward_wraps_past_2_31_elements():
    """Each sequence has 128 rows of float32 dQ. The offsets that wrap fall inside `lead`."""
    q, k, v = (x.requires_grad_() for x in qkv(1, 1, 128, batch=8300, heads=16))
    scratch = 8300 * 16 * 128 * 128 * 4
    torch.empty(2**33 + scratch + 2**31, dtype=torch.uint8, device="cuda")  # it is cut up from here
    lead = torch.full((2**30,), -1, device="cuda")
    start = torch.empty(scratch, dtype=torch.uint8, device="cuda").data_ptr()
    if start != lead.data_ptr() + 2**33:
        raise RuntimeError("the allocator does not put new tensors behind the lead")
    with sdpa_kernel(FLASH):
        scaled_dot_product_attention(q, k, v).sum().backward()
    is_written = any(each.item() != -1 for each in lead.aminmax())
    return is_written and "another tensor, 8 GiB before its own memory, was overwritten"


@fault
def efficient_head_offsets_wrap():
    return compare(EFFICIENT, *far_apart(5, 2**30))


@fault
def efficient_head_offsets_wrap_sooner_in_backward():
    return compare(EFFICIENT, *far_apart(3, 2**30, 2), gradients=("q", "k", "v"))


@fault
def cudnn_offsets_of_dout_wrap():
    dout, *_ = far_apart(3, 2**30, 16)
    return compare(CUDNN, *qkv(16, 16, heads=3), gradients=("q", "k", "v"), dout=dout)


def run_one(name):
    torch.manual_seed(0)
    try:
        found = FAULTS[name]()
    except RuntimeError as error:
        found = f"raises {str(error).splitlines()[0][:110]}"
    print(f"shows: {found}" if found else "does not show")


def run_all():
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    print(f"torch {torch.__version__}, {gpu or 'no GPU'}")
    names = [name for name in FAULTS if name not in UNSAFE and (gpu or name.startswith("cpu"))]
    started = {
        name: subprocess.Popen([sys.executable, __file__, name], stdout=subprocess.PIPE, text=True)
        for name in names
    }
    for name, process in started.items():
        said = process.communicate()[0].strip()
        print(f"{name}: {said or f'the process died with status {process.returncode}'}")


if __name__ == "__main__":
    run_one(sys.argv[1]) if sys.argv[1:] else run_all()
