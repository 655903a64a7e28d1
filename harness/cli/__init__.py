"""The command line. torch is imported inside the commands, behind the status line."""

import itertools
import sys
import tempfile
import traceback
from collections.abc import Iterator
from importlib import metadata
from typing import Annotated

from typer import Exit, Option, Typer

from attncheck.cli import compare, kernel_commands, release, selftest, watch
from attncheck.cli.options import BAD_INPUT, NOT_TESTED, PLAIN
from attncheck.cli.terminal import say
from attncheck.reference.errors import InputError, Unavailable

app = Typer(help="Fuzz attention kernels against a float64 reference.", **PLAIN)
app.command()(kernel_commands.run)
app.command()(kernel_commands.replay)
app.command("list")(kernel_commands.list_all)
app.command(context_settings=watch.SETTINGS)(watch.watch)
app.command()(compare.compare)
app.command()(selftest.selftest)
app.command()(release.report)
app.command()(release.gate)
app.add_typer(release.adiffs_app, name="adiffs")


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"attncheck {metadata.version('attncheck')}")
        raise Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that come before a command."""


def _with_default_script(words: list[str]) -> Iterator[str]:
    """Yield the words, giving a bare `--script` its default, as typer has no optional values."""
    for word, following in itertools.zip_longest(words, words[1:], fillvalue="-"):
        yield word
        if (
            word == "--script"
            and words[0] == "replay"
            and (following.startswith("-") or "=" in following)
        ):
            yield kernel_commands.DEFAULT_SCRIPT


def main() -> None:
    from hypothesis.configuration import set_hypothesis_home_dir

    try:
        with tempfile.TemporaryDirectory(prefix="attncheck-") as scratch:
            set_hypothesis_home_dir(scratch)  # or it leaves a cache in the user's folder
            app(list(_with_default_script(sys.argv[1:])), prog_name="attncheck")
    except InputError as error:
        say(f"error: {error}", error=True)
        sys.exit(BAD_INPUT)
    except Unavailable as error:
        say(f"NOT TESTED: {error}", error=True)
        sys.exit(NOT_TESTED)
    except OSError as error:
        say(f"error: {error}", error=True)
        sys.exit(NOT_TESTED)
    except Exception:
        # Exit 1 would blame the kernel.
        traceback.print_exc()
        say("error: this is a fault in attncheck, not a verdict on the kernel", error=True)
        sys.exit(NOT_TESTED)
