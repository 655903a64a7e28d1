"""The adapters' stand-ins, in the modules where `watch` looks for the libraries' functions."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import types
from unittest import mock

import amd_stand_ins
import rocm_triton_stand_ins
import test_flash_attention
import test_flashinfer
import test_flashinfer_fa3
import test_sageattention
import test_sglang
import test_tilegym
import torch
import vllm_stand_in

from attncheck.kernels.adapters import checkout
from attncheck.kernels.libraries import ADAPTERS

#: While it holds anything, each function takes its queries for smaller than they are.
FAULT = []
_OURS = "attncheck.kernels.adapters."


def entry(function, names=None, drops=()):
    """The function as an entry point. `names` are the library's for its leading parameters."""

    def call(*args, **kwargs):
        at = [x in ("q", "query", "q_extend") for x in leading].index(True)
        if FAULT:
            args = (*args[:at], (args[at].float() * 0.5).to(args[at].dtype), *args[at + 1 :])
        return function(*args, **{x: y for x, y in kwargs.items() if x not in drops})

    kind = inspect.Parameter
    own = inspect.signature(function).parameters.values()
    if names is None:
        leading = [x.name for x in own]
        own = [x for x in own if x.kind != kind.VAR_KEYWORD]
    else:
        leading = names.split()
        own = [kind(x, kind.POSITIONAL_OR_KEYWORD) for x in leading]
    call.__signature__ = inspect.Signature([*own, kind("others", kind.VAR_KEYWORD)])
    return call


def vllm():
    modules = {f"vllm.{x}": dict(y) for x, y in vllm_stand_in.MODULES.items()}
    mla = "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata"
    for names in modules.values():
        for name, leading in {
            "unified_attention": None,
            "flash_attn_varlen_func": None,
            "flash_mla_with_kvcache": mla,
            "flash_mla_with_kvcache_fp8": f"{mla} num_splits softmax_scale causal",
            "flash_mla_sparse_fwd": None,
        }.items():
            if name in names:
                names[name] = entry(names[name], leading)
    platform = mock.Mock(fp8_dtype=lambda: torch.float8_e4m3fn)
    modes = types.SimpleNamespace(NONE=0, FP8_PER_TENSOR=1, INT8_PER_TOKEN_HEAD=2)
    unified = modules["vllm.v1.attention.ops.triton_unified_attention"]
    unified |= {"current_platform": platform, "KVQuantMode": modes}
    return modules | {"vllm.platforms": {"current_platform": platform}}


def sglang():
    pages = "kv_indptr kv_indices"
    two_stages = (
        f"q_extend k_extend v_extend o_extend k_buffer v_buffer qo_indptr {pages} custom_mask "
        "is_causal mask_indptr max_len_extend k_scale v_scale"
    )
    unified = f"q o k_buffer v_buffer k_scale v_scale qo_indptr {pages} prefix_lens max_len_extend"
    decode = (
        f"q k_buffer v_buffer o {pages} attn_logits attn_lse num_kv_splits max_kv_splits sm_scale "
        "k_scale v_scale"
    )
    return {
        "sglang.kernels.arch": {"current_arch": lambda: mock.Mock(supports_pdl=False)},
        f"{test_sglang.KERNELS}.extend_attention": {
            "extend_attention_fwd": entry(test_sglang.extend_attention_fwd, two_stages),
            "extend_attention_fwd_unified": entry(
                test_sglang.extend_attention_fwd_unified, unified
            ),
        },
        f"{test_sglang.KERNELS}.decode_attention": {
            "decode_attention_fwd": entry(test_sglang.decode_attention_fwd, decode)
        },
    }


def wrapper(base):
    """The class, with what a real wrapper keeps of its construction and its plan."""

    class Wrapper(base):
        def __init__(self, workspace, *layout, backend, **options):
            super().__init__(workspace, *layout, backend=backend, **options)
            self._kv_layout, self._backend = (*layout, "NHD")[0], backend
            self._jit_module = None
            if "use_tensor_cores" in options:
                self.use_tensor_cores = options["use_tensor_cores"]

        @functools.wraps(base.plan)
        def plan(self, *args, **options):
            base.plan(self, *args, **options)
            self._plan_info, self._pos_encoding_mode = [], "NONE"
            vars(self).update({f"_{x}": y for x, y in self.planned.items()})
            self._paged_kv_indices_buf = self.planned.get("paged_kv_indices")

        begin_forward = plan
        run = entry(base.run)

        def forward(self, *args, **options):
            self.planned |= options
            vars(self).update({f"_{x}": y for x, y in options.items()})
            return self.run(*args, return_lse=True)

    return Wrapper


def flashinfer(home=test_flashinfer):
    prefill = {
        "single_prefill_with_kv_cache": entry(test_flashinfer.single_prefill_with_kv_cache),
        "BatchPrefillWithRaggedKVCacheWrapper": wrapper(home.BatchPrefillWithRaggedKVCacheWrapper),
        "BatchPrefillWithPagedKVCacheWrapper": wrapper(home.BatchPrefillWithPagedKVCacheWrapper),
    }
    decode = {
        "single_decode_with_kv_cache": entry(test_flashinfer.single_decode_with_kv_cache),
        "BatchDecodeWithPagedKVCacheWrapper": wrapper(
            test_flashinfer.BatchDecodeWithPagedKVCacheWrapper
        ),
    }
    return {
        "flashinfer": prefill | decode,
        "flashinfer.prefill": prefill,
        "flashinfer.decode": decode,
    }


def sageattention():
    core = test_sageattention.StandIn()
    ends = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    functions = {
        "sageattn": entry(core.sageattn),
        "sageattn_varlen": entry(core.sageattn_varlen, f"q k v {ends}"),
    }
    return {"sageattention.core": functions}


def tilegym():
    routed = {x.__name__: entry(x, drops=["backend"]) for x in test_tilegym.DISPATCHED}
    direct = {x.__name__: entry(x) for x in test_tilegym.DIRECT}
    return {
        "tilegym": {"get_current_backend": lambda: "tilecpp"},
        "tilegym.ops": routed,
        "tilegym.ops.ops": routed,
        "tilegym.ops.cutile.attention": direct,
    }


def aiter():
    home, triton = rocm_triton_stand_ins, "aiter.ops.triton"
    ends = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    names = ("flash_attn_func", "flash_attn_varlen_func", "mha_batch_prefill_func")
    composable = {x: entry(getattr(amd_stand_ins.Later, x)) for x in names}
    return {
        "aiter": {"_version": types.SimpleNamespace(__version__="0.1")},
        "aiter.ops.mha": composable | {"cmdGenFunc_mha_varlen_fwd": lambda **_: None},
        f"{triton}.utils.device_info": {},
        f"{triton}._triton_kernels.flash_attn_triton_amd.utils": {"get_arch": str},
        f"{triton}.attention.mha": {
            "mha_set_impl": home.mha_set_impl,
            "flash_attn_func": entry(home.flash_attn_func),
            "flash_attn_varlen_func": entry(home.flash_attn_varlen_func, f"q k v {ends}"),
        },
        f"{triton}.attention.unified_attention": {
            "unified_attention": entry(home.unified_attention),
            "e4m3_dtype": home.e4m3_dtype,
        },
        f"{triton}.attention.pa_decode": {
            "paged_attention_decode": entry(home.paged_attention_decode)
        },
    }


def flash_attention():
    def functions(library):
        return {x: entry(getattr(library, x)) for x in vars(library) if x.startswith("flash")}

    two, four = functions(test_flash_attention.Two), functions(test_flash_attention.Four)
    return {
        "flash_attn": two,
        "flash_attn.flash_attn_interface": two,
        "flash_attn_interface": functions(test_flash_attention.Three),
        "flash_attn.cute": four,
        "flash_attn.cute.interface": four,
    }


LIBRARIES = {
    "flashinfer-fa3": functools.partial(flashinfer, test_flashinfer_fa3),
    "flash-attn": flash_attention,
    **{x.__name__: x for x in (vllm, sglang, flashinfer, sageattention, tilegym, aiter)},
}


@contextlib.contextmanager
def installed(modules):
    """Make modules of those names and contents, and forget them and our adapters afterwards."""
    on_a_gpu = {"INTERPRETED": False, "TRITON_DTYPES": ("bf16", "fp16"), "TRITON_DEVICES": ("cpu",)}
    folders = {x.place.partition(".")[0] for x in ADAPTERS.values()} - {"pytorch", "transformers"}
    prefixes = (f"{_OURS}rocm_triton", *(f"{_OURS}{x}." for x in folders))
    roots = {name.partition(".")[0] for name in modules}

    def take_out():
        names = [x for x in sys.modules if x.startswith(prefixes) or x.split(".")[0] in roots]
        return {x: sys.modules.pop(x) for x in names if not x.endswith(".calls")}

    sources = {x: "" for x in os.environ if x.startswith("ATTNCHECK_") and x.endswith("_SOURCE")}
    with mock.patch.dict(os.environ, sources), mock.patch.multiple(checkout, **on_a_gpu):
        before = take_out()
        for name, contents in modules.items():
            parts = name.split(".")
            for package in (".".join(parts[: n + 1]) for n in range(len(parts))):
                if package not in sys.modules:
                    path = "/".join(["", "absent", *package.split(".")])
                    checkout.stand_in(package, __path__=[path], __file__=path, __version__="1")
            vars(sys.modules[name]).update(contents)
        try:
            yield
        finally:
            take_out()
            sys.modules.update(before)


@contextlib.contextmanager
def adapter(name):
    """That adapter, on its library's stand-in."""
    library = next(y for x, y in LIBRARIES.items() if name.startswith(x))
    file, _, function = ADAPTERS[name].place.partition(":")
    with installed(library()):
        with mock.patch("pathlib.Path.read_bytes", return_value=b""):
            module = importlib.import_module(f"{_OURS}{file}")
        module._WORKSPACE_BYTES = 16
        yield getattr(module, function)
