"""The tiles of each fused kernel, for each kind of GPU."""

import torch

from attncheck.reference.fused.arguments import Form

TILE = 64  # every tile's side divides this

# By depth, whether it is for the budget, and result: own, other, columns, warps and stages.
# They are from `benchmarks/fused_tune.py` on an H100 and an H200.
_HOPPER = {
    (128, False, "out"): (32, 32, 128, 4, 2),
    (128, False, "dq"): (32, 64, 128, 8, 1),
    (128, False, "dk"): (32, 64, 128, 8, 1),
    (128, False, "dv"): (32, 32, 128, 4, 2),
    (128, True, "out"): (64, 32, 128, 4, 1),
    (128, True, "dq"): (64, 16, 64, 4, 1),
    (128, True, "dk"): (64, 16, 128, 4, 1),
    (128, True, "dv"): (64, 32, 128, 4, 1),
    (64, False, "out"): (64, 16, 64, 4, 2),
    (64, False, "dq"): (64, 32, 64, 4, 2),
    (64, False, "dk"): (64, 32, 64, 4, 2),
    (64, False, "dv"): (64, 32, 64, 4, 2),
    (64, True, "out"): (64, 32, 64, 4, 1),
    (64, True, "dq"): (64, 16, 64, 4, 1),
    (64, True, "dk"): (64, 32, 64, 4, 1),
    (64, True, "dv"): (64, 32, 64, 4, 2),
}
# By depth, result and whether it is for the values: own, other, warps and stages.
_HOPPER_SCREEN = {
    (128, "out", True): (32, 32, 4, 2),
    (128, "dq", True): (32, 64, 8, 1),
    (128, "dkv", True): (64, 32, 8, 1),
    (128, "out", False): (64, 64, 4, 2),
    (128, "dq", False): (64, 32, 4, 2),
    (128, "dkv", False): (64, 32, 4, 2),
    (64, "out", True): (64, 16, 4, 2),
    (64, "dq", True): (64, 32, 4, 2),
    (64, "dkv", True): (64, 16, 4, 2),
    (64, "out", False): (64, 64, 4, 2),
    (64, "dq", False): (64, 32, 4, 2),
    (64, "dkv", False): (64, 32, 4, 2),
}


def depth_for(widest: int, device: torch.device) -> int:
    """Return the depth of a step over the head dim. The deeper takes 160 KiB of shared memory."""
    architecture = _architecture(device)
    is_roomy = architecture == 80 or architecture // 10 in (9, 10)
    return 128 if 64 < widest <= 128 and is_roomy else 64


def form_of(result: str, width: int, depth: int, operand: torch.Tensor, **flags: bool) -> Form:
    """Return the tuned tiles, or else small ones that fit every GPU and spill little."""
    budget, wide, is_double = flags.get("budget", False), width > depth, operand.itemsize == 8
    is_simple = not (wide or flags["extras"])
    form = Form(
        result=result,
        by_keys=result in ("dk", "dv"),
        own=32 if is_double else 64,
        other=16 if budget else 32,
        depth=depth,
        columns=64 if budget else depth,
        wide=wide,
        warps=4,
        stages=2 if is_simple else 1,
        **flags,
    )
    is_usual = is_simple and not (budget and (is_double or form.rounded_operands))
    if is_usual and _architecture(operand.device) == 90:
        own, other, columns, warps, stages = _HOPPER[depth, budget, result]
        return form._replace(own=own, other=other, columns=columns, warps=warps, stages=stages)
    return form


def screen_depth(widest: int, device: torch.device, *, is_general: bool) -> int:
    """Return the screen's depth. Small problems all have one, so that little is compiled."""
    return depth_for(128 if is_general else widest, device)


def screen_forms(
    result: str, width: int, depth: int, device: torch.device, *, extras: bool, is_general: bool
) -> list[Form]:
    """Return the screen's sweeps for a result: one for a small problem, and two for a large one."""
    form = Form(result, result == "dkv", 32, 32, depth, depth, width > depth, extras, 8, 1)
    if is_general:
        other, is_roomy = 64 if depth > 64 else 32, _architecture(device) >= 90
        if extras or form.wide:  # these take every problem
            own = 16 if depth > 64 else 32  # Triton 3.9 fails to compile 16 for gfx1100
            return [form._replace(own=own, other=other, wide=True, extras=True, budget=True)]
        return [form._replace(other=other if is_roomy and not form.by_keys else 32, budget=True)]
    forms = [form, form._replace(own=64, warps=4, exact=False, budget=True)]
    if extras or form.wide or _architecture(device) != 90:
        return forms
    tuned = (_HOPPER_SCREEN[depth, result, each.exact] for each in forms)
    return [
        x._replace(own=a, other=b, warps=c, stages=d)
        for x, (a, b, c, d) in zip(forms, tuned, strict=True)
    ]


def whole(size: int, unit: int) -> int:
    """Round a size up to whole units."""
    return -(-size // unit) * unit


def _architecture(device: torch.device) -> int:
    """Return the number in sm90, or 0 for AMD. The interpreter runs sm90's tiles."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 0 if torch.version.hip else 10 * major + minor
