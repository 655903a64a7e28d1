"""The faults that attncheck finds in FlashAttention 4. See showing.py for how to run it."""

from importlib.metadata import version

from flash_attn.cute import flash_attn_func
from showing import error, exact, fault, main, qkv


def error_of(q, k, v, scale=0.125):
    out, _ = flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), softmax_scale=scale)
    return error(out.transpose(1, 2), exact(q, k, v, scale))


@fault(control=0.125, trigger=-0.125)
def scale_of_0_or_less(scale):
    return error_of(*qkv(2, 2), scale)


@fault(control=65535, trigger=65536)
def too_many_heads(heads):
    return error_of(*qkv(1, 2, heads=heads))


@fault(control=65535, trigger=65536)
def too_many_sequences(batch):
    return error_of(*qkv(1, 2, batch=batch))


if __name__ == "__main__":
    main(f"flash-attn-4 {version('flash-attn-4')}")
