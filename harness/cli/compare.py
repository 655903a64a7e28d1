"""The `compare` command. torch is imported inside it, behind the status line."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from attncheck.cli.options import exit_code
from attncheck.cli.terminal import say, status


def compare(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="safetensors, npz or npy files that hold q, k, v and out between them.",
        ),
    ],
    scale: Annotated[float | None, Option(help="Default: 1/sqrt(head dim).")] = None,
    causal: Annotated[
        bool | None, Option("--causal/--no-causal", help="Default: not causal.")
    ] = None,
    window: Annotated[
        str | None, Option(metavar="LEFT,RIGHT", help="Inclusive. none is unbounded.")
    ] = None,
    align: Annotated[
        str | None, Option(help="bottom_right or top_left. Default: bottom_right.")
    ] = None,
    sink_tokens: Annotated[
        int | None, Option(help="The first keys, which escape the left bound.")
    ] = None,
    softcap: Annotated[float | None, Option(help="Default: none.")] = None,
    dropout_p: Annotated[float | None, Option(help="Needs the tensor keep.")] = None,
    layout: Annotated[str | None, Option(help="bhsd or bshd. Default: bhsd.")] = None,
    lse_base: Annotated[str | None, Option(help="e or 2. Default: e.")] = None,
    name: Annotated[
        list[str] | None, Option(metavar="OURS=YOURS", help="Such as out=attn_output. Repeatable.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Leave out something that a file holds. Repeatable."),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]FORMAT",
            help="What raw bits or widened values stand for: bf16, or k=e4m3fn. Repeatable.",
        ),
    ] = None,
    arithmetic: Annotated[
        list[str] | None,
        Option(
            metavar="FIELD=VALUE", help="Where the kernel rounds, such as scores=input. Repeatable."
        ),
    ] = None,
    kernel: Annotated[
        str | None, Option(help="Run this kernel on the inputs, and judge its results instead.")
    ] = None,
    device: Annotated[
        str | None, Option(help="For the reference. Default: the first GPU, else the CPU.")
    ] = None,
) -> None:
    """Judge tensors that were saved from a kernel.

    Tensors are named like the arguments of attncheck.assert_attention_close. The options from
    --scale to --lse-base may also be in the files, as arrays or as safetensors metadata.
    """
    given = {key: value for key, value in locals().items() if value is not None}
    with status("Checking the tensors"):
        from attncheck.cli.compare_files import compare_files
        from attncheck.properties.captured.capture import SETTINGS

        report = compare_files(
            files,
            {key: given[key] for key in SETTINGS if key in given},
            names=name or [],
            ignored=ignore or [],
            dtypes=dtype or [],
            arithmetic=arithmetic or [],
            device=device,
            kernel=kernel,
        )
    say(report.text)
    raise Exit(exit_code(report))
