"""Compile the Triton kernels for GPUs that are not here, and check their shared memory.

    python benchmarks/triton_compile.py [--all] [TARGET...]

By default it builds one variant of each kernel, with every feature between them. `--all` builds
the variants of every form, width and number format. Nothing is launched. Each line also has a
thread's registers, and the bytes of its stack, which is where registers spill.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
import time

import torch
import triton
from triton.backends.compiler import GPUTarget

from attncheck import Case
from attncheck.kernels.triton import declaration, function, hardware, launch
from attncheck.properties import inputs
from attncheck.properties.calling.call import Call
from attncheck.properties.observer import UNOBSERVED

KIB = 1024
# The most shared memory that one block may have, from NVIDIA's and AMD's documentation.
TARGETS = {
    "sm80": (GPUTarget("cuda", 80, 32), 163 * KIB),
    "sm90": (GPUTarget("cuda", 90, 32), 227 * KIB),
    "sm100": (GPUTarget("cuda", 100, 32), 227 * KIB),
    "gfx90a": (GPUTarget("hip", "gfx90a", 64), 64 * KIB),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * KIB),
    "gfx950": (GPUTarget("hip", "gfx950", 64), 160 * KIB),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 64 * KIB),
    "gfx1201": (GPUTarget("hip", "gfx1201", 32), 64 * KIB),
}
PAGED = "paging=block_table grad=false"
MLA = f"seq_q=1 seq_k=64 head_dim=576 value_dim=512 {PAGED}"
MASKS = "causal=true attention_chunk=16 bidirectional_ranges=spans tree_mask=deep block_mask=random"
APPEND = "append=true rotary=half"


def some_cases(fp8_formats):
    yield "seq_q=64 head_dim=128"
    yield "seq_q=64 head_dim=128 softcap=30"
    yield f"{MLA} shared_kv=true num_splits=2"
    for name in fp8_formats[:1]:
        yield f"seq_q=64 head_dim=128 {PAGED} fp8={name} fp8_operands=qkv fp8_scale=page"
    yield f"seq_q=64 head_dim=128 {MASKS}"
    yield f"seq_q=1 seq_k=64 head_dim=128 {PAGED} {APPEND} quantised=kv:int8:1xall"


def all_cases(fp8_formats):
    forms = ["seq_q=64", "seq_q=1", "seq_q=64 softcap=30", f"seq_q=64 {PAGED}", f"seq_q=1 {PAGED}"]
    numbers = ["dtype=bf16", "dtype=fp16"]
    for name in fp8_formats:
        numbers += [f"fp8={name}", f"fp8={name} dtype=fp16", f"fp8={name} fp8_operands=qkv"]
    for dim, form, number in itertools.product((64, 128, 256), forms, [*numbers, "dtype=fp32"]):
        yield f"{form} seq_k=300 head_dim={dim} {number} num_splits=2"
    for extra, shared, number in itertools.product(("", "softcap=30"), (True, False), numbers):
        yield f"{MLA} {extra} shared_kv={shared} {number} num_splits=2"
    yield from serving_cases(fp8_formats, numbers)


def serving_cases(fp8_formats, numbers):
    codes = ["int8", *(each for each in fp8_formats if each == "e4m3fn")]
    scaled = [f"quantised=kv:{x}:1xall dtype={y}" for x in codes for y in ("bf16", "fp16")]
    for dim in (64, 128, 256):
        for number in [*numbers, "dtype=fp32", *scaled]:
            yield f"seq_q=64 seq_k=300 head_dim={dim} {MASKS} {number} num_splits=2"
        for rows, number in itertools.product((1, 64), scaled):
            yield f"seq_q={rows} seq_k=300 head_dim={dim} {PAGED} {number} num_splits=2"
    for shared in (True, False):
        yield from (f"{MLA} {MASKS} shared_kv={shared} {number}" for number in numbers + scaled)
        yield from (f"{MLA} shared_kv={shared} {number}" for number in scaled)
    for number in [*numbers, "dtype=fp32", *scaled]:
        yield f"seq_q=1 seq_k=64 {PAGED} append=true {number}"
        if "qkv" not in number:
            yield f"seq_q=1 seq_k=64 {PAGED} {APPEND} rotary_dtype=input {number}"


class Driver:
    """As much of a GPU driver as compiling asks for."""

    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        return TARGETS[self.name][0]

    def get_current_device(self):
        return self.name

    def get_current_stream(self, device):
        return None


def build(target, cases):
    """Yield each new variant that the cases would launch on the target, compiled."""
    triton.runtime.driver.set_active(Driver(target))
    hardware.of = lambda device: hardware.Hardware(target, 1)
    function.INTERPRETED = True  # so that it takes CPU tensors
    declaration.INTERPRETED = True
    declared = declaration.declared(torch.device("cpu"))
    built, seen, by_key = [], set(), {}

    def compile_only(jitted, programs, arguments, variant):
        options = {"grid": (1,), "num_warps": variant.warps, "num_stages": variant.stages}
        compiled = jitted.warmup(*arguments, launch.constants(variant), **options)
        # A launch reuses whatever was compiled under its key.
        first = by_key.setdefault(launch.key_of(jitted, arguments, variant), compiled)
        assert first.hash == compiled.hash, f"two compilations of {compiled.name} share a key"
        built.append((compiled, variant))

    launch.run = compile_only
    for text in cases:
        Call(declared, inputs.build(Case.parse(text), torch.device("cpu")), UNOBSERVED).run()
        for compiled, variant in built:
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                yield text, compiled, variant
        built.clear()


def kernels_for(target, is_all):
    cases = (all_cases if is_all else some_cases)(hardware.Hardware(target, 1).fp8_formats)
    return ((compiled.name, compiled, text) for text, compiled, _ in build(target, cases))


def registers(compiled):
    """Return the registers of a thread, and the bytes of its stack."""
    if "cubin" not in compiled.asm:
        listing, names = compiled.asm["amdgcn"], ("vgpr_count", "private_segment_fixed_size")
    else:
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            line = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            listing, names = subprocess.check_output(line, text=True), ("REG", "STACK")
    return [int(re.search(rf"\b{name}: *(\d+)", listing)[1]) for name in names]


def main(description, kernels_for):
    """`kernels_for` gives each compiled kernel between its name and its case."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("--all", action="store_true")
    options, too_large = parser.parse_args(), 0
    for target in options.targets:
        limit, started = TARGETS[target][1], time.monotonic()
        for name, compiled, text in kernels_for(target, options.all):
            shared = compiled.metadata.shared
            too_large += shared > limit
            verdict = "fits" if shared <= limit else "TOO LARGE"
            count, stack = registers(compiled)
            print(
                f"{target} {name} {shared / KIB:.0f} of {limit // KIB} KiB {verdict}, "
                f"{count} registers, stack {stack} "
                f"({time.monotonic() - started:.0f} s): {text}",
                flush=True,
            )
    sys.exit(1 if too_large else 0)


if __name__ == "__main__":
    main(__doc__, kernels_for)
