"""Checkouts of AOTriton, AITER and FlashAttention whose kernels are plain torch.

Each function takes its arguments as the library's source does. `FAULTS` names those to plant.
"""

import torch

from attncheck.kernels import tiled

FAULTS = set()
BOTTOM_RIGHT = -2147483646


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def aotriton(folder, minor, kernels="tritonsrc"):
    numbers = zip(("MAJOR", "MINOR", "PATCH"), (0, minor, 0), strict=True)
    files = {
        "CMakeLists.txt": "".join(f"set(AOTRITON_VERSION_{x}_INT {y})\n" for x, y in numbers),
        f"{kernels}/fwd_kernel.py": "",
        f"{kernels}/dropout.py": "",
        f"{kernels}/flash.py": f"import dropout, fwd_kernel, {__name__}\n"
        f"globals().update({__name__}.aotriton_kernels({minor}))\n",
    }
    return write(folder, files)


class AotritonKernel:
    def __init__(self, run, tensors, others):
        names = [{"Out": "o"}.get(x, x.lower()) for x in tensors.split()]
        self.run, self.tensors = run, dict(zip(tensors.split(), names, strict=True))
        strides = [f"stride_{name}{axis}" for name in names for axis in "zhmn"]
        self.arg_names = [*self.tensors, *strides, *others.split()]

    def __getitem__(self, grid):
        def launch(**given):
            assert [*given] == self.arg_names
            for key, name in self.tensors.items():
                if given[key].numel():
                    strides = [given[f"stride_{name}{axis}"] for axis in "zhmn"]
                    given[key] = given[key].as_strided(given[key].shape, strides)
            floats = {x: y.handle.data.item() for x, y in given.items() if hasattr(y, "handle")}
            self.run({name.lower(): value for name, value in (given | floats).items()})

        return launch


def aotriton_kernels(minor):
    shared = "L Sm_scale cu_seqlens_q cu_seqlens_k num_seqlens max_seqlen_q max_seqlen_k Batch"
    shared += " dropout_p philox_seed_ptr Window_left Window_right CAUSAL_TYPE BIAS_TYPE"
    shared += " seq_strides_q seq_strides_k NUM_XCDS" * (minor > 11)
    return {
        "attn_fwd": AotritonKernel(_forward, "Q K V B Out", shared),
        "bwd_preprocess": AotritonKernel(id, "Out DO", "Delta"),
        "bwd_preprocess_varlen": AotritonKernel(id, "Out DO", "Delta"),
        "bwd_kernel_dk_dv": AotritonKernel(_backward, "Q K V B DO DK DV", shared),
        "bwd_kernel_dq": AotritonKernel(_backward, "Q K V B DO DQ DB", shared),
        "bwd_kernel_fuse": AotritonKernel(_backward, "Q K V B DO DK DV DQ DB", shared),
    }


def _place(given, side, number):
    """Return the index of a sequence's tokens."""
    if not given["num_seqlens"]:
        return number, slice(None), slice(given[f"max_seqlen_{side}"])
    start, end = given[f"cu_seqlens_{side}"][number : number + 2].tolist()
    if given["num_seqlens"] < 0:
        return number, slice(None), slice(end - start)
    first = (
        int(given[f"seq_strides_{side}"][number])
        if len(given.get(f"seq_strides_{side}", ()))
        else start
    )
    return 0, slice(None), slice(first, first + end - start)


def _sequences(given):
    """Yield each sequence's number, its two places, its operands, its output and its LSE."""
    for number in range(given["batch"]):
        rows, keys = _place(given, "q", number), _place(given, "k", number)
        q, k, v = given["q"][rows], given["k"][keys], given["v"][keys]
        bias = given["b"][number] if given["bias_type"] else q.new_zeros(*q.shape[:2], k.shape[1])
        group = len(q) // len(k)
        if "grouped bias" in FAULTS and "dk" in given:
            bias = bias[: len(k)].repeat_interleave(group, 0)
        q, k, v, bias = operands = [x.detach().double().requires_grad_() for x in (q, k, v, bias)]
        left, right = given["window_left"], given["window_right"]
        if left == BOTTOM_RIGHT:
            left, right = q.shape[1], k.shape[1] - q.shape[1]
        ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
        hidden = ((ahead < -left) | (ahead > right)) & bool(given["causal_type"])
        generator = torch.Generator().manual_seed(given["philox_seed_ptr"][0].item() + 999 * number)
        kept = torch.rand(bias.shape, generator=generator) >= given["dropout_p"]
        with torch.enable_grad():
            scores = q @ k.repeat_interleave(group, 0).mT * given["sm_scale"] + bias
            scores = scores.masked_fill(hidden | bias.isinf(), -1e300)
            weights = scores.softmax(-1) * (scores > -1e300) * kept / (1 - given["dropout_p"])
            out = weights @ v.repeat_interleave(group, 0)
        yield number, rows, keys, operands, out, scores.logsumexp(-1)


def _forward(given):
    if given["num_seqlens"] > 0 and "seq_strides_q" in given:
        table = given["seq_strides_q" if len(given["seq_strides_q"]) else "cu_seqlens_q"]
        shape = 1, given["q"].shape[1], int(table[-1])
        given["l"] = given["l"].flatten()[: shape[1] * shape[2]].view(shape)
    for number, rows, _, _, out, lse in _sequences(given):
        given["out"][rows] = out
        by_sequence = number, slice(None), slice(lse.shape[1])
        given["l"][rows if "seq_strides_q" in given else by_sequence] = lse


def _backward(given):
    for number, rows, keys, operands, out, _ in _sequences(given):
        gradients = torch.autograd.grad(out, operands, given["do"][rows].double())
        places = {"dq": rows, "dk": keys, "dv": keys, "db": number}
        for (name, place), gradient in zip(places.items(), gradients, strict=True):
            if name in given and given[name].numel():
                given[name][place] = gradient


def aiter(folder):
    ours = f"from {__name__} import"
    asks = "import triton\nARCH = triton.runtime.driver.active.get_current_target().arch\n"
    files = {
        "__init__.py": "raise ImportError('this needs HIP')",
        "ops/triton/utils/device_info.py": "",
        "ops/triton/_triton_kernels/flash_attn_triton_amd/utils.py": f"{asks}get_arch = ARCH.lower",
        "ops/triton/attention/mha.py": f"{ours} *",
        "ops/triton/attention/unified_attention.py": f"{ours} unified_attention, e4m3_dtype",
        "ops/triton/attention/pa_decode.py": f"{ours} paged_attention_decode",
    }
    return write(folder / "aiter", files).parent


e4m3_dtype = torch.float8_e4m3fn
_IMPLEMENTATION = []
mha_set_impl = _IMPLEMENTATION.append


def _attend(q, k, v, *, scale, window=(-1, -1), slopes=None, **others):
    """With tokens before heads, and -1 for no bound."""
    scale *= 1.02 if "scale" in FAULTS else 1
    window = tuple(None if side < 0 else side for side in window)
    is_dense = q.ndim == 4
    if is_dense:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, lse = tiled.attention(q, k, v, scale=scale, window=window, alibi_slopes=slopes, **others)
    return out.transpose(1, 2) if is_dense else out, lse


# fmt: off
def flash_attn_func(
    q, k, v, *, softmax_scale, causal, window_size, alibi_slopes, dropout_p, return_lse, sink=None,
    **lengths,
):
    assert return_lse
    assert _IMPLEMENTATION[-1] == "dao_ai" or window_size[1] == -1
    slopes = None if alibi_slopes is None else alibi_slopes[0]
    return _attend(
        q, k, v, scale=softmax_scale, causal=causal, window=window_size, slopes=slopes,
        dropout_p=dropout_p, seed=int(torch.randint(2**24, ())), sink_logits=sink, **lengths,
    )


def flash_attn_varlen_func(q, k, v, ends_q, ends_k, max_seqlen_q, max_seqlen_k, **options):
    out, lse = flash_attn_func(q, k, v, cu_seqlens_q=ends_q, cu_seqlens_k=ends_k, **options)
    return out, lse if _IMPLEMENTATION[-1] == "dao_ai" else lse.T


def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
    window_size, block_table, softcap, q_descale, k_descale, v_descale, *, alibi_slopes,
    output_scale, qq_bias, sinks,
):
    assert causal
    out.copy_(_attend(
        q, k, v, scale=softmax_scale, causal=True, window=window_size, slopes=alibi_slopes,
        softcap=softcap if softcap > 0 else None, sink_logits=sinks, cu_seqlens_q=cu_seqlens_q,
        seqlens_k=seqused_k, block_table=block_table, k_descale=k_descale, v_descale=v_descale,
    )[0])


def paged_attention_decode(
    output, query, key_cache, value_cache, seq_lens, block_tables, attn_scale, max_seq_len,
    compute_type, k_scale, v_scale, *, alibi_slopes,
):
    assert str(compute_type) == "fp16"
    assert key_cache.stride() == value_cache.stride()
    caches = (key_cache, k_scale), (value_cache, v_scale)
    k, v = (x.float() * scale[..., None] for x, scale in caches)
    output.copy_(tiled.attention(
        query[:, :, None].float(), k, v, scale=attn_scale * (1.02 if "scale" in FAULTS else 1),
        alibi_slopes=alibi_slopes, seqlens_k=seq_lens, block_table=block_tables, page_layout="hnd",
    )[0][:, :, 0])


def flash_attention(folder):
    files = {
        "__init__.py": '__version__ = "2.8.3"\nimport flash_attn_2_cuda',
        "flash_attn_triton_amd/fwd_prefill.py": "",
        "flash_attn_triton_amd/bwd_prefill_split.py": "",
        "flash_attn_triton_amd/interface_fa.py": f"from {__name__} import *\n"
        "from flash_attn.layers.rotary import apply_rotary_emb",
    }
    return write(folder / "flash_attn", files).parent


def fwd(
    q, k, v, out, alibi_slopes, dropout_p, softmax_scale, causal, window_size_left,
    window_size_right, softcap, return_softmax, **lengths,
):
    return *_attend(q, k, v, scale=softmax_scale, causal=causal, **lengths), None, None


def varlen_fwd(
    q, k, v, out, seqused_k, leftpad_k, block_table_, max_seqlen_q, max_seqlen_k, zero_tensors,
    **options,
):
    out, lse, *rest = fwd(q, k, v, out, **options)
    return out, lse.T, *rest


def bwd(dout, q, k, v, out, softmax_lse, dq, dk, dv, deterministic, **options):
    operands = [x.detach().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        out = fwd(*operands, None, return_softmax=False, **options)[0]
    return *torch.autograd.grad(out, operands, dout), None


def varlen_bwd(*tensors, max_seqlen_q, max_seqlen_k, zero_tensors, **options):
    return bwd(*tensors, **options)
# fmt: on
