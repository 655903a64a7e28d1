"""The public names, arguments and flags, a line each. Run it to add new ones to the stored list."""

import inspect
from pathlib import Path

import typer.main

import attncheck
from attncheck import cli, pytest_plugin, strategies
from attncheck.kernels import contract, keywords, registry, tiled
from attncheck.kernels.faults import PLANTED
from attncheck.kernels.sound import SOUND
from attncheck.properties.trials import TRIALS
from attncheck.suites import suite

FILE = Path(__file__).with_suffix(".txt")


def arguments(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = f" at {place}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({each.replace(annotation=each.empty)}){where}"


def flags(name, command):
    yield from (f"{name} {flag}" for x in command.params for flag in (*x.opts, *x.secondary_opts))
    for word, each in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", each)


def surface():
    for module in (attncheck, strategies):
        for name in module.__all__:
            each, dotted = getattr(module, name), f"{module.__name__}.{name}"
            has_arguments = inspect.isfunction(each) or name in ("Case", "Arithmetic")
            yield from arguments(dotted, each) if has_arguments else [dotted]
    yield from (f"Case.{name}" for name in dir(attncheck.Case) if name[0] != "_")
    yield from arguments("tiled.attention", tiled.attention.function)
    yield from flags("attncheck", typer.main.get_command(cli.app))
    for kind, names in {
        "pytest option": pytest_plugin._OPTIONS,
        "keyword": keywords.KEYWORDS,
        "declaration": contract._DEFAULTS,
        "kernel": [*registry.REGISTERED, *PLANTED, *SOUND],
        "trial": TRIALS,
        "suite": suite.shipped(),
    }.items():
        yield from (f"{kind} {name}" for name in names)


if __name__ == "__main__":
    stored = FILE.read_text().splitlines() if FILE.exists() else []
    FILE.write_text("".join(f"{line}\n" for line in sorted({*stored, *surface()})))
