"""Small random models of transformers, through prefill, decode and a training step."""

import sys

import pytest
import torch
from toys import totals, watching

# Under `python -m pytest`, transformers would take our folder of this name for its own dependency.
sys.modules.setdefault("kernels", None)
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SIZES = {
    **{"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 100},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
}
KINDS = {
    "llama": {"attention_dropout": 0.1},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def model_of(kind, implementation, device="cpu", dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind] | changes)
    options = {"attn_implementation": implementation, "dtype": dtype}
    return transformers.AutoModelForCausalLM.from_config(config, **options).to(device)


def use(model):
    ids = torch.randint(2, 100, (2, 20), generator=torch.Generator().manual_seed(0)).to(
        model.device
    )
    mask = torch.ones_like(ids)
    mask[1, :7] = 0
    model.eval().generate(ids[:1], max_new_tokens=2, do_sample=False)
    model.generate(ids, attention_mask=mask, max_new_tokens=2, do_sample=False)
    loss = model.train()(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss
    loss.backward()
    return loss


@pytest.mark.parametrize(
    ("kind", "implementation"),
    [("llama", "sdpa"), ("mistral", "sdpa"), *((each, "eager") for each in KINDS)],
)
def test_a_healthy_model_passes_in_every_layer_and_phase(device, kind, implementation):
    plain = use(model_of(kind, implementation, device))
    with watching() as seen:
        assert torch.equal(use(model_of(kind, implementation, device)), plain)
    assert totals(seen) == (18, 0), seen
    assert {row.layer for row in seen.rows} == {f"model.layers.{n}.self_attn" for n in range(3)}
    assert {row.phase for row in seen.rows} == {"forward", "decode", "backward"}
    assert all(row.backend.startswith(implementation) for row in seen.rows)
    assert seen.warnings == []


def test_an_option_that_their_function_lacks_draws_a_warning_and_fails_a_users(monkeypatch):
    def capless(module, query, key, value, attention_mask, softcap=None, **kwargs):
        return sound(module, query, key, value, attention_mask, **kwargs)

    def theirs(module, query, key, value, attention_mask, **kwargs):
        return capless(module, query, key, value, attention_mask, **kwargs)

    gemma, theirs.__module__ = model_of("gemma2", "eager"), "transformers.integrations"
    sound = transformers.models.gemma2.modeling_gemma2.eager_attention_forward
    for function, expected in ((capless, (0, 3)), (theirs, (3, 0))):
        monkeypatch.setattr(sys.modules[sound.__module__], "eager_attention_forward", function)
        with watching() as seen, torch.no_grad():
            gemma(torch.arange(9)[None])
        assert totals(seen) == expected
    assert seen.warnings[0].startswith("eager ignores the model's soft cap: 3 calls")


def test_keys_that_eager_attention_loses_are_not_taken_for_dropout(monkeypatch):
    llama = transformers.models.llama.modeling_llama
    sound = llama.eager_attention_forward

    def losing(module, query, key, value, *args, **kwargs):
        weights = sound(module, query, key, value, *args, **kwargs)[1] * (torch.arange(40) < 20)
        return (weights @ llama.repeat_kv(value, 2)).transpose(1, 2), weights

    monkeypatch.setattr(llama, "eager_attention_forward", losing)
    with watching() as seen:
        model_of("llama", "eager").train()(torch.arange(80).view(2, 40))
    assert (totals(seen), "dropout removed" in str(seen)) == ((0, 3), True)


def test_eager_shows_as_less_accurate():
    errors = {}
    for implementation in ("sdpa", "eager"):
        with watching() as seen:
            use(model_of("llama", implementation, initializer_range=0.5))
        errors[implementation] = sum(row.error for row in seen.rows if row.phase == "forward")
    assert errors["eager"] > 2 * errors["sdpa"]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_autocast_and_a_static_cache_pass(device, implementation):
    model = model_of("llama", implementation, device, torch.float32)
    with watching() as seen, torch.autocast(device.type, torch.bfloat16):
        use(model)
        options = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": 3}
        model_of("llama", implementation, device).eval().generate(
            torch.arange(1, 9, device=device)[None], **options
        )
    assert totals(seen) == (27, 0), seen
    assert all(row.shape.startswith("bf16") for row in seen.rows)


@pytest.mark.parametrize("implementation", ["sdpa", "eager", "mine"])
def test_a_fault_in_one_layers_function_is_named(monkeypatch, implementation):
    llama, functions = transformers.models.llama.modeling_llama, transformers.AttentionInterface
    sound = llama.eager_attention_forward if implementation == "eager" else functions()["sdpa"]

    def broken(module, *args, scaling, **kwargs):
        return sound(
            module, *args, scaling=scaling * (1.2 if module.layer_idx == 1 else 1), **kwargs
        )

    if implementation == "eager":
        monkeypatch.setattr(llama, "eager_attention_forward", broken)
    else:
        monkeypatch.setitem(functions._global_mapping, implementation, broken)
    with watching() as seen:
        use(model_of("llama", implementation))
    assert {each.layer for each in seen.failures} == {"model.layers.1.self_attn"}, seen
    assert {each.phase for each in seen.failures} == {"forward", "decode"}


def test_a_function_that_rearranges_its_tensors_leaves_the_verdict_to_its_kernel(monkeypatch):
    functions, model = transformers.AttentionInterface, model_of("llama", "sdpa")
    eager = transformers.models.llama.modeling_llama.eager_attention_forward
    model.config._attn_implementation = "my_flash"
    for function, checked in ((functions()["sdpa"], 3), (eager, 0)):
        monkeypatch.setitem(functions._global_mapping, "my_flash", function)
        with watching() as seen, torch.no_grad():
            model.eval()(torch.arange(9)[None])
        assert totals(seen) == (checked, 0)
    assert "3 calls of my_flash could not be judged" in str(seen)


def test_a_compiled_model_stays_one_graph_and_is_counted():
    torch.compiler.reset()
    model = torch.compile(model_of("llama", "eager").eval(), backend="eager", fullgraph=True)
    with watching() as seen, torch.no_grad():
        model(torch.arange(9)[None], use_cache=False)
    assert "3 calls of transformers could not be judged: traced by torch.compile" in str(seen)


@pytest.mark.gpu
def test_flex_attention_through_the_interface_passes():
    model = model_of("gemma2", "flex_attention", "cuda")
    ids = torch.arange(200, device="cuda")[None] % 100
    with watching() as seen:
        model(ids, labels=ids).loss.backward()
    assert (totals(seen), seen.rows[0].backend[:4]) == ((6, 0), "flex"), seen
