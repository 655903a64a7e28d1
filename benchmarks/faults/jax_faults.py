"""The faults that attncheck finds in JAX's attention. See showing.py for how to run it."""

import functools
import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import numpy as np
import torch
from showing import DEVICE, band, error, exact, fault, gradient, main, qkv


def to_jax(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return jnp.asarray(tensor.float().cpu().numpy(), dtype)


def to_torch(array):
    return torch.from_numpy(np.array(array, np.float32)).to(DEVICE)


def attention(implementation, q, k, v, scale=0.125, **options):
    attend = functools.partial(
        jax.nn.dot_product_attention, scale=scale, implementation=implementation, **options
    )
    out = jax.jit(attend)(*(to_jax(each.transpose(1, 2)) for each in (q, k, v)))
    return to_torch(out).transpose(1, 2)


@fault(control=0.125, trigger=-0.125)
def cudnn_scale_of_0_or_less(scale):
    q, k, v = qkv(2, 2)
    return error(attention("cudnn", q, k, v, scale), exact(q, k, v, scale))


@fault(control=True, trigger=False)
def cudnn_ignores_a_right_window_of_0(causal):
    q, k, v = qkv(4, 4)
    got = attention("cudnn", q, k, v, local_window_size=(2, 0), is_causal=causal)
    return error(got, exact(q, k, v, visible=band(q, k, 2)))


@fault(control=0, trigger=4)
def cudnn_low_scores_give_nan_dq(shift):
    q, k, v = qkv(64, 64)
    q, k, dout = q + shift, k - shift, torch.randn_like(q)
    query, *others, cotangent = (to_jax(each.transpose(1, 2)) for each in (q, k, v, dout))
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    got = to_torch(jax.vjp(attend, query, *others)[1](cotangent)[0]).transpose(1, 2)
    return error(got, gradient(lambda q: exact(q, k, v), q.double(), dout), 0.2)


@fault(control=1.0, trigger=2**-20)
def cudnn_rounds_a_small_dbias_coarsely(size):
    q, k, v = qkv(16, 16, batch=2, heads=2, dtype=torch.float16)
    bias, dout = torch.randn(2, 2, 16, 16).to(q), torch.randn_like(q) * size
    *arrays, cotangent = (to_jax(each.transpose(1, 2)) for each in (q, k, v, dout))
    attend = functools.partial(jax.nn.dot_product_attention, *arrays, implementation="cudnn")
    got = to_torch(jax.vjp(attend, to_jax(bias))[1](cotangent)[0])
    return error(got, gradient(lambda bias: exact(q, k, v, bias=bias), bias.double(), dout), 0.03)


@fault(control=2, trigger=1)
def xla_refuses_a_lone_query_in_fp16(queries):
    q, k, v = qkv(queries, 2, dtype=torch.float16)
    return error(attention("xla", q, k, v), exact(q, k, v))


@fault(control=2, trigger=1)
def xla_rounds_the_products_of_a_lone_query(queries):
    q, k, v = qkv(queries, 16, heads=8)
    return error(attention("xla", q, k, v, 8.0), exact(q, k, v, 8.0), 0.01)


if __name__ == "__main__":
    main(f"jax {jax.__version__}")
