"""What the commands share: exit codes, and options that mean the same in each."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from attncheck.running.report import Report

# The exit codes suit `git bisect run`.
PASSED, FAILED, BAD_INPUT, NOT_TESTED, INTERRUPTED = 0, 1, 2, 125, 130

PLAIN: dict[str, Any] = {
    "add_completion": False,
    "no_args_is_help": True,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}

AdiffsFolder = Annotated[
    Path | None,
    Option(
        "--adiffs",
        metavar="DIR",
        help="Your known problems, layered over the shipped ones. Default: ./adiffs, if it exists.",
    ),
]


def exit_code(report: "Report") -> int:
    return PASSED if report.passed else FAILED if report.failures else NOT_TESTED
