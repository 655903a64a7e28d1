"""Finding an earlier run's kernel in this checkout, and never in the one that the run tested."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from attncheck.kernels import sources
from attncheck.kernels.contract import Kernel
from attncheck.reference.errors import InputError
from attncheck.suites import files
from attncheck.suites.runs.stored_run import StoredRun

_REMEDY = "name the candidate with --kernel"


def address_here(run: StoredRun, kernel: str) -> str:
    """Return the `--kernel` value that gives this checkout's form of the run's kernel."""
    place = run.identity(kernel).place
    if ":" not in place and run.address(kernel) is None:
        raise InputError(f"the run does not say where {kernel} is; {_REMEDY}")
    home, _, function = place.rpartition(":")
    file, here = Path(home).expanduser(), Path.cwd()
    if not home.endswith(".py") or (not file.is_absolute() and place == kernel):
        return place if ":" in place else str(run.address(kernel))
    if not file.is_absolute() and file.is_file():
        return place
    file = Path(run.header.get("folder", ""), file)
    listed = {str(each.get("address")) for each in run.header["kernels"].values()}
    found = next((x for x in _endings(file) if f"{x.resolve()}:{function}" not in listed), None)
    if found and not file.is_relative_to(here):
        return f"{found}:{function}"
    digest = run.about(kernel).get("source_digest")
    is_edited = file.is_file() and digest not in (None, files.digest(file.read_bytes()))
    if file.is_relative_to(here):
        if found and not is_edited and not _is_its_checkout(run):  # it may be a nested checkout
            raise InputError(f"{run.path} tested {file}, and there is also {found}; {_REMEDY}")
        return f"{file.relative_to(here)}:{function}"
    if is_edited or _is_its_checkout(run):
        return f"{file}:{function}"
    raise InputError(f"{run.path} tested {file}, and {here} has no such file; {_REMEDY}")


def require_this_checkout(run: StoredRun, earlier: str, kernel: Kernel) -> None:
    """Raise `InputError` if the kernel imports the run's form of a module that differs here.

    That happens when the last release is still installed, or on the path.
    """
    here, named = Path.cwd(), Path(str(kernel.address).rpartition(":")[0])
    if named.suffix == ".py" and not named.is_relative_to(here):
        return  # the user has pointed elsewhere
    folder, recorded = run.header.get("folder"), run.about(earlier).get("sources", {})
    for name, file in sources.files_of(kernel).items():
        if sources.is_installed(file):
            is_theirs = recorded.get(name) == sources.digest(file)
        else:
            is_theirs = not file.is_relative_to(here) and file.is_relative_to(folder or "/")
        depth = name.count(".") + 1 + (file.stem == "__init__")
        ours = next(_endings(file, depth, ("", "src")), None) if is_theirs else None
        if ours and sources.digest(ours) != sources.digest(file):
            raise InputError(
                f"Python imports {name} from {file}, and this checkout has another form of it in "
                f"{ours}; install this checkout, or put it on PYTHONPATH"
            )


def _endings(file: Path, least: int = 1, roots: Sequence[str] = ("",)) -> Iterator[Path]:
    """Yield each ending of the path that is another file here, the longest first."""
    for start, root in itertools.product(range(1, len(file.parts) - least + 1), roots):
        if (ending := Path(root, *file.parts[start:])).is_file() and ending.resolve() != file:
            yield ending


def _is_its_checkout(run: StoredRun) -> bool:
    return "folder" in run.header and Path.cwd().is_relative_to(run.header["folder"])
