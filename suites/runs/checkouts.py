"""Finding an earlier run's kernel in this checkout, and never in the one that the run tested."""

from pathlib import Path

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
    if file.is_relative_to(here):
        return f"{file.relative_to(here)}:{function}"
    endings = (Path(*file.parts[start:]) for start in range(1, len(file.parts)))
    if found := next((each for each in endings if each.is_file()), None):
        return f"{found}:{function}"
    digest = run.about(kernel).get("source_digest")
    is_edited = file.is_file() and digest not in (None, files.digest(file.read_bytes()))
    if is_edited or _is_its_checkout(run):
        return f"{file}:{function}"
    raise InputError(f"{run.path} tested {file}, and {here} has no such file; {_REMEDY}")


def require_this_checkout(run: StoredRun, file: Path | None) -> None:
    """Raise `InputError` if a module was imported from the run's checkout, and we have our own."""
    if file and "folder" in run.header and file.is_relative_to(run.header["folder"]):
        ours = file.relative_to(run.header["folder"]).resolve()
        if ours.is_file() and not file.is_relative_to(Path.cwd()):
            raise InputError(f"Python imports the kernel from {file}, not from {ours}; {_REMEDY}")


def _is_its_checkout(run: StoredRun) -> bool:
    return "folder" in run.header and Path.cwd().is_relative_to(run.header["folder"])
