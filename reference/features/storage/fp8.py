"""Operands that are stored in FP8, with descales for each tensor, head or page."""

from attncheck.reference.case import Case
from attncheck.reference.features.feature import Form, Keywords, Limits
from attncheck.reference.features.storage.paging import Paging
from attncheck.reference.features.storage.varlen import PAGED
from attncheck.reference.fields import FP8_SCALES
from attncheck.reference.formats import FP8_FORMATS
from attncheck.reference.picker import Picker


class Fp8(Form):
    field, percent, drawn_first = "fp8", 20, True

    def keywords(self) -> Keywords:
        return {f"{x}_descale": [] for x in "qkv"} | {f"{x}_page_descale": [PAGED] for x in "kv"}

    def expressible(self, named: frozenset[str]) -> Limits:
        if not (letters := _letters(named)):
            return {"fp8": "none"}
        subsets = ("q", "k", "v", "qk", "qv", "kv", "qkv")
        by_head = ["tensor", "head"] if all(f"{x}_descale" in named for x in letters) else []
        by_page = all(f"{x}_page_descale" in named for x in letters if x != "q")
        return {
            "fp8_operands": [each for each in subsets if set(each) <= set(letters)],
            "fp8_scale": by_head + ["page"] * (by_page and letters != "q"),
        }

    def claimed(self, named: frozenset[str]) -> Limits:
        return {"fp8": "e4m3fn", "fp8_operands": _letters(named)} if _letters(named) else {}

    def suits(self, pick: Picker, case: Case) -> bool:
        scalable = pick.choices.among("fp8_scale", ("tensor", "head")) or pick.may_be_on("paging")
        return bool(scalable and _operands(pick, case))

    def draw(self, pick: Picker, case: Case) -> Case:
        if not (options := _operands(pick, case)):
            raise pick.impossible("fp8_operands")
        operands = pick.one_of(options)
        if case.paging == "none" and not pick.choices.among("fp8_scale", ("tensor", "head")):
            case = Paging().draw(pick, case)
        paged = case.paging != "none"
        return case.replace(
            fp8=pick.on("fp8", ("e4m3fn", *FP8_FORMATS)),
            fp8_operands=operands,
            fp8_scale=pick.field("fp8_scale", FP8_SCALES, lambda by: paged or by != "page"),
            dtype="bf16" if "q" in operands else case.dtype,
        )


def _letters(named: frozenset[str]) -> str:
    return "".join(x for x in "qkv" if named & {f"{x}_descale", f"{x}_page_descale"})


def _operands(pick: Picker, case: Case) -> list[str]:
    def possible(operands: str) -> bool:
        halves_of_shared = case.shared_kv and ("k" in operands) != ("v" in operands)
        return not halves_of_shared and (
            "q" not in operands or pick.choices.allows("dtype", "bf16")
        )

    return pick.options("fp8_operands", ("kv", "qkv") * 6, possible)
