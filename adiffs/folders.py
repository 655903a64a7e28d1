"""The `<arch>.toml` files: the user's folder, layered over the shipped one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from attncheck.adiffs.acceptance import Acceptance, read_acceptance
from attncheck.adiffs.entry import Entry, read_entry
from attncheck.adiffs.versions import Versions
from attncheck.reference.errors import InputError, about, brief, unknown
from attncheck.reference.fields import choice, flag
from attncheck.suites import files

ADIFFS_VERSION = 1
DEFAULT_FOLDER = Path("adiffs")
_KEYS = ("version", "tier", "experimental_with", "use_shipped", "entry", "accepted")


@dataclass(frozen=True, kw_only=True)
class Known:
    """What is known of one architecture."""

    tier: str | None = None  # supported, unless some file says otherwise
    experimental_with: tuple[Versions, ...] = ()
    use_shipped: bool = True
    entries: tuple[Entry, ...] = ()
    accepted: tuple[Acceptance, ...] = ()

    def is_experimental(self, versions: Mapping[str, str]) -> bool:
        early = any(each.hold(versions) for each in self.experimental_with)
        return early or self.tier == "experimental"

    def overview(self) -> tuple[str, str, str, str]:
        """Return the tier, the numbers of gaps and defects, and the toolchains they are about."""
        tier = self.tier or "inherited"
        if self.experimental_with:
            tier += f" (experimental with {' or '.join(map(str, self.experimental_with))})"
        gaps = sum(entry.is_gap for entry in self.entries)
        toolchains = dict.fromkeys(str(x.versions) for x in self.entries if x.versions.wanted)
        return tier, str(gaps), str(len(self.entries) - gaps), "; ".join(toolchains)

    def over(self, shipped: "Known") -> "Known":
        """Return this layered over `shipped`. Its tier wins, as does its entry of the same name."""
        if not self.use_shipped:
            return self
        names = {entry.name for entry in self.entries}
        inherited = () if self.tier else shipped.experimental_with
        return Known(
            tier=self.tier or shipped.tier,
            experimental_with=self.experimental_with + inherited,
            entries=self.entries + tuple(x for x in shipped.entries if x.name not in names),
            accepted=self.accepted,
        )


class Adiffs:
    """The shipped files and the user's (by default `./adiffs`, if any), all read and checked."""

    def __init__(self, folder: Path | None = None, *, may_be_new: bool = False) -> None:
        if folder is None and (DEFAULT_FOLDER / "__init__.py").exists():
            if may_be_new:
                raise InputError("./adiffs is a Python package; name your own folder with --adiffs")
        elif folder is None and (may_be_new or DEFAULT_FOLDER.is_dir()):
            folder = DEFAULT_FOLDER
        self.folder = folder and folder.expanduser()
        self.paths: dict[str, Path | Traversable] = {}
        if self.folder and (self.folder.exists() or not may_be_new):
            if not self.folder.is_dir():
                raise InputError(f"there is no adiffs folder {self.folder}")
            self.paths = _by_architecture(self.folder.iterdir())
        self.own = {name: _load(path, name, shipped=False) for name, path in self.paths.items()}
        shipped = _by_architecture(resources.files("attncheck.adiffs").iterdir())
        self.shipped = {name: _load(path, name, shipped=True) for name, path in shipped.items()}

    def of(self, architecture: str) -> Known:
        return self.own.get(architecture, Known()).over(self.shipped.get(architecture, Known()))

    def path_of(self, architecture: str) -> Path:
        """Return the path of the user's file, which may not exist yet."""
        assert self.folder is not None
        return Path(str(self.paths.get(architecture, self.folder / f"{architecture}.toml")))


def architecture_name(given: str) -> str:
    """Return the plain name, such as `gfx90a` for `GFX90A:sramecc+` and `sm90` for `sm_90a`."""
    name = given.strip().lower().partition(":")[0]
    if match := re.fullmatch(r"sm_?(\d+)[af]?", name):
        return f"sm{match[1]}"
    if re.fullmatch(r"gfx[0-9a-f]+|cpu[-_][a-z0-9_-]+", name):
        return name.replace("_", "-")
    raise InputError(
        f"{brief(given)} names no architecture; they look like sm90, gfx942 and cpu-avx2, "
        "and `attncheck list` shows this machine's"
    )


def parse(text: str, architecture: str, *, shipped: bool = False) -> Known:
    top = files.parse_toml(text, "adiffs", ADIFFS_VERSION)
    for key in top.keys() - _KEYS:
        raise unknown("key", key, _KEYS)
    entries: dict[str, Entry] = {}
    for number, given in enumerate(files.listed(top.get("entry", [])), 1):
        name = given.get("name") if isinstance(given, dict) else None
        with about(f"entry {number}" + (f" ({name})" if name else "")):
            entry = read_entry(given, f"{architecture} entry {number}", shipped=shipped)
            if entries.setdefault(entry.name, entry) is not entry:
                raise InputError("an earlier entry has that name")
    accepted = []
    for number, given in enumerate(files.listed(top.get("accepted", [])), 1):
        with about(f"accepted {number}"):
            accepted.append(read_acceptance(given))
    with about("tier"):
        tier = choice("supported", "experimental")(top["tier"]) if "tier" in top else None
    with about("experimental_with"):
        early = tuple(map(Versions.read, files.listed(top.get("experimental_with", []))))
        if not all(each.wanted for each in early):
            raise InputError("a table is empty")
    with about("use_shipped"):
        use_shipped = flag(top.get("use_shipped", True))
    return Known(
        tier=tier,
        experimental_with=early,
        use_shipped=use_shipped,
        entries=(*entries.values(),),
        accepted=(*accepted,),
    )


def _load(path: Path | Traversable, architecture: str, *, shipped: bool) -> Known:
    text = files.read_text(path, "adiffs file")
    with about(str(path)):
        return parse(text, architecture, shipped=shipped)


def _by_architecture(paths: Iterable[Path | Traversable]) -> dict[str, Path | Traversable]:
    found: dict[str, Path | Traversable] = {}
    for path in sorted(paths, key=lambda each: each.name):
        if path.name.lower().endswith(".toml") and not path.name.startswith("."):
            with about(str(path)):
                name = architecture_name(path.name[: -len(".toml")])
                if found.setdefault(name, path) is not path:
                    raise InputError(f"{found[name].name} is for the same architecture")
    return found
