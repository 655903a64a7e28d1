import subprocess
import sys

import pytest
import torch
from judging import CPU, judge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attncheck.kernels import registry, sdpa


@pytest.mark.parametrize("name", ["sdpa-math", "sdpa-flash", "sdpa-efficient", "sdpa-cudnn"])
def test_each_backend_passes_and_gives_its_lse(name, device):
    if device.type not in registry.resolve(name, device).devices:
        pytest.skip(f"{name} does not run on {device}")
    result = judge(name, "batch=2 heads_q=2 seq_q=70 causal=true", device)
    assert result.status == "pass", result.message
    lse = [] if name == "sdpa-math" else ["lse"]
    assert list(result.measurements) == ["out", *lse, "dq", "dk", "dv"]


@pytest.mark.parametrize("name", ["sdpa-math", "sdpa-flash"])
def test_causal_mask_and_bias_go_together(name):
    heads = 4 if torch.__version__ < "2.7" else 2  # the CPU kernel of 2.6 declines GQA
    case = f"heads_q=4 heads_kv={heads} seq_q=20 seq_k=33 causal=true mask=random bias=normal"
    assert judge(name, case).status == "pass"


def test_dropout_is_seeded_and_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    assert judge("sdpa-math", "seq_q=100 dropout_p=0.3").status == "pass"
    assert torch.equal(torch.get_rng_state(), before)


def test_a_backend_declines_what_it_cannot_do():
    lax = sdpa._adapter(SDPBackend.FLASH_ATTENTION, value_dims=[16, 64])
    assert judge(lax, "value_dim=64").status == "pass"
    assert judge(lax, "value_dim=16").status == "declined"


def test_a_silent_fallback_is_noticed(monkeypatch):
    def falls_back(*arguments, **keywords):
        with sdpa_kernel(SDPBackend.MATH):
            return scaled_dot_product_attention(*arguments, **keywords)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", falls_back)
    result = judge("sdpa-flash", "seq_q=8", CPU)
    assert result.status == "declined"
    assert "did not run" in result.message


@pytest.mark.slow
def test_a_check_does_not_import_the_compiler():
    code = (
        "import sys, attncheck\n"
        "assert attncheck.check_case('sdpa-flash', 'seq_q=5', properties='memory').passed\n"
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_cudnn_is_not_held_to_equal_bits():
    assert (sdpa.cudnn(CPU).deterministic, sdpa.flash(CPU).deterministic) == ("none", "forward")
