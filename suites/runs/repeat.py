"""`run --like`: the kernels and cases of an earlier run."""

from pathlib import Path

from attncheck.reference.base_case import BaseCase
from attncheck.reference.errors import InputError
from attncheck.reference.family import parse_case
from attncheck.suites import files
from attncheck.suites.runs.stored_run import Record, namesake, open_runs
from attncheck.suites.workers.timeouts import DEFAULT_TIMEOUT

Trials = tuple[str, ...] | None


class Earlier:
    def __init__(self, path: Path, architecture: str) -> None:
        """Read the runs. Of runs on several architectures, take this one's if there are any."""
        runs = open_runs([path])
        self._runs = [run for run in runs if run.architecture == architecture] or runs
        self.timeout = max(run.header.get("timeout") or DEFAULT_TIMEOUT for run in self._runs)
        self._cases: dict[str, dict[BaseCase, Trials]] = {}
        for run in self._runs:
            for line, record in run.records():
                if not record.get("shrunk"):
                    try:
                        case = parse_case(record["case"])
                    except InputError as error:
                        raise run.damaged(line, error) from None
                    self._cases.setdefault(record["kernel"], {})[case] = _trials(record)
        if not self._cases:
            raise InputError(f"{path} has no case to repeat")

    @property
    def digest(self) -> str:
        return files.digest(repr(self._cases))

    def kernels(self) -> list[str]:
        """Return the kernels as they were typed, so that a relative path finds this checkout's."""
        found = {}
        for name in self._cases:
            addresses = (run.address(name) for run in self._runs if name in run.header["kernels"])
            found[name] = next(addresses, None)
            if found[name] is None:
                raise InputError(f"the run does not say where {name} is; name it with --kernel")
        return [str(address) for address in found.values()]

    def counterpart(self, kernel: str) -> str | None:
        """Return the earlier kernel that this one follows: its namesake, or else the only one."""
        addresses = {run.address(x): x for run in self._runs for x in run.header["kernels"]}
        name = namesake(kernel, self._cases) or addresses.get(kernel)
        if name in self._cases:
            return name
        return next(iter(self._cases)) if len(self._cases) == 1 else None

    def cases(self, kernel: str) -> dict[BaseCase, Trials]:
        """Return the cases of the kernel's counterpart, or all of them if it has none."""
        name = self.counterpart(kernel)
        chosen = [self._cases[name]] if name else self._cases.values()
        return {case: trials for cases in chosen for case, trials in cases.items()}


def _trials(record: Record) -> Trials:
    """Return the trials to repeat, or None if the case stopped early and may now go further."""
    is_whole = record["status"] == "pass" or "trial" in record
    return tuple(map(str, record.get("trials", ()))) if is_whole else None
