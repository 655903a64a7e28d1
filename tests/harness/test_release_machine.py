"""Whatever is done to a kernel and its run folders, the gate is green only if it should be.

The machine keeps its own account of what each folder holds, and never asks attncheck for it.
"""

import itertools
import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from project import SOFTCAP, write

BASE = {"deterministic": True}
EDITS = {  # with whether a release of it may ship
    "unchanged": ({}, True),
    "reworded": ({"body": "pass  # a comment"}, True),
    "gains softcap": ({"keywords": "softcap", "body": SOFTCAP}, True),
    "ignores softcap": ({"keywords": "softcap"}, False),
    "declines softcap": (
        {"keywords": "softcap", "body": "if softcap: raise attncheck.Unsupported"},
        False,
    ),
    "broken import": ({"factor": 2}, False),
    "broken in fp16": ({"body": "v = v * (1 + (q.dtype == torch.half))"}, False),
    "declines most": ({"body": "if q.shape[2] > 1: raise attncheck.Unsupported"}, False),
    "no backward": ({"gradients": []}, False),
    "looser": ({"arithmetic": {"scores": "input"}}, False),
    "exempt": ({"exempt": "all"}, False),
    "not deterministic": ({"deterministic": False}, False),
}


@dataclass(frozen=True)
class Held:
    """What a folder holds."""

    edit: str  # or "baseline"
    shards: tuple[int, ...] = (1, 2)
    is_whole: bool = True
    origin: int = 0  # the same in a copy


class Releases(RuleBasedStateMachine):
    fresh = home = None
    seen = set()  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.held, self.numbers, self.edit = {}, itertools.count(1), None
        os.chdir(self.home)
        for name in ("runs", "linked"):
            shutil.rmtree(name, ignore_errors=True)
            Path(name).mkdir()
        Path("runs/link").symlink_to("../linked")

    def place(self, where):
        return Path(where, f"r{next(self.numbers)}")

    def run(self, folder, options):
        """Run in the checkout of the current edit. The baseline names its own by its full path."""
        os.chdir(self.home / self.edit)
        code = self.fresh(f"run {options} --out '{self.home / folder}'")[0]
        os.chdir(self.home)
        return code

    wheres = st.sampled_from(["runs", "runs/deep/deeper", "linked"])
    edits = st.sampled_from(sorted(EDITS)) | st.sampled_from([x for x in EDITS if EDITS[x][1]])

    @initialize(edit=edits, where=wheres, shards=st.booleans())
    def begin(self, edit, where, shards):
        self.edit = edit
        for shard in (1, 2) if shards else (None,):
            self.test(where, shard)

    @rule(edit=edits)
    def edit_the_kernel(self, edit):
        self.edit = edit

    @rule(where=wheres, shard=st.sampled_from([None, 1, 2]))
    def test(self, where, shard):
        folder, made = self.place(where), Path("made", f"{self.edit} {shard}")
        if not made.exists():  # a run takes a second, and a copy does not
            self.run(made, "--like ../baseline" + f" --shard {shard}/2" * bool(shard))
        shutil.copytree(made, folder)
        self.held[folder] = Held(self.edit, (shard,) if shard else (1, 2), origin=hash(made))

    @rule(where=wheres)
    def copy_the_baseline(self, where):
        self.held[shutil.copytree("baseline", self.place(where))] = Held("baseline")

    @precondition(lambda self: self.held)
    @rule(
        data=st.data(),
        where=wheres,
        action=st.sampled_from(["copy", "remove", "remove", "cut", "mix", "resume"]),
    )
    def handle(self, data, where, action):
        folder = data.draw(st.sampled_from(sorted(self.held)))
        held, results = self.held[folder], folder / "results.jsonl"
        if action == "copy":
            self.held[shutil.copytree(folder, self.place(where))] = held
        elif action == "remove":
            shutil.rmtree(folder)
            del self.held[folder]
        elif action == "cut":
            lines = [
                x for x in results.read_text().splitlines(True) if not json.loads(x).get("shrunk")
            ]
            kept = [x for x in lines if json.loads(x)["status"] == "pass"][:-1]
            results.write_text("".join(kept))
            self.held[folder] = replace(held, is_whole=False)
        elif action == "mix":
            shutil.copy("baseline/results.jsonl", results)
            self.held[folder] = replace(held, is_whole=held.edit == "baseline", origin=-1)
        elif held.edit != "baseline":
            code = self.run(folder, "--resume")
            assert code == 2 or (self.edit == held.edit and held.origin != -1)
            self.held[folder] = replace(held, is_whole=held.is_whole or code != 2)

    @invariant()
    def the_gate_is_green_only_for_one_sound_candidate_that_was_tested(self):
        held = self.held.values()
        edits, shards = {x.edit for x in held}, {n for x in held for n in x.shards}
        halves = {x.shards for x in held} - {(1, 2)}
        is_whole = shards == {1, 2} and len(halves) != 1 and all(x.is_whole for x in held)
        may_ship = is_whole and len(edits) == 1 and EDITS.get(*edits, (None, False))[1]
        code, out, error = self.fresh("gate runs --baseline baseline")
        assert code in ((0,) if may_ship else (1, 2)), out + error
        self.seen.add(code)


@pytest.mark.slow
def test_no_green_for_a_candidate_that_is_broken_or_untested(fresh, tmp_path):
    for name, (changes, _) in {"old": ({}, True), **EDITS}.items():
        write(name, **BASE | changes)
    os.chdir("old")
    assert (
        fresh(f"run suite.toml --kernel {tmp_path}/old/mine.py:attention --out ../baseline")[0] == 0
    )
    Releases.fresh, Releases.home = staticmethod(fresh), tmp_path
    for edit in EDITS:  # each alone, whatever the machine goes on to draw
        alone = Releases()
        alone.begin(edit, "runs", shards=False)
        alone.the_gate_is_green_only_for_one_sound_candidate_that_was_tested()
    settings = hypothesis.settings(max_examples=150, stateful_step_count=6)
    run_state_machine_as_test(Releases, settings=settings)
    assert Releases.seen == {0, 1, 2}
