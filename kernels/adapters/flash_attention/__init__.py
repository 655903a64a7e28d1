"""FlashAttention's adapters."""

from attncheck.kernels.adapters.library import Library, Table

_FLASH_ATTENTION_2 = "pip install flash-attn --no-build-isolation"
FLASH_ATTENTION_2 = Library(
    "flash_attn_2_cuda",
    _FLASH_ATTENTION_2,
    "any",
    has_run=False,
    on_rocm=Library(
        "flash_attn.flash_attn_interface",  # the Triton build has no extension
        _FLASH_ATTENTION_2,
        "AMD",
        hint="for its Triton build, set FLASH_ATTENTION_TRITON_AMD_ENABLE=TRUE",
    ),
)
FLASH_ATTENTION_3 = Library(
    "flash_attn_interface", "a build of hopper/ in FlashAttention's source", "NVIDIA", has_run=False
)
# FlashAttention 2 ships an early `flash_attn.cute`, which lacks this module.
FLASH_ATTENTION_4 = Library(
    "flash_attn.cute.cache_utils", "pip install --pre flash-attn-4", "NVIDIA"
)
FLASH_ATTENTION_TRITON_AMD = Library(
    "flash_attn.flash_attn_triton_amd",
    "pip install flash-attn einops",
    "any",
    source="ATTNCHECK_FLASH_ATTN_SOURCE",
    in_triton=True,
)

TABLE: Table = {
    FLASH_ATTENTION_TRITON_AMD: [
        (
            "flash-attn-triton-amd",
            "triton_amd:attention",
            "FA2's Triton for AMD; off ROCm, only its algorithm",
        )
    ],
    FLASH_ATTENTION_2: [("flash-attn-2", "version_2:attention", "FlashAttention 2")],
    FLASH_ATTENTION_3: [("flash-attn-3", "version_3:attention", "FlashAttention 3")],
    FLASH_ATTENTION_4: [("flash-attn-4", "version_4:attention", "FlashAttention 4")],
}
