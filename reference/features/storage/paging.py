"""K and V in a pool of pages, under a block table or a CSR list."""

from attncheck.reference.base_case import Changes
from attncheck.reference.case import Case
from attncheck.reference.features.feature import Form, Keywords, Limits
from attncheck.reference.features.storage.layouts import allow_no_batch_axis
from attncheck.reference.features.storage.varlen import PAGED, ragged
from attncheck.reference.fields import PAGE_LAYOUTS, PAGINGS
from attncheck.reference.picker import Picker

_FORMS = dict(zip(PAGED, PAGINGS[1:], strict=True))
_PAGE_SIZES = (16, 1, 2, 8, 16, 32, 64, 128, 256, 3, 48)
_MOST_UNUSED_POOL_ELEMENTS = 2**22


class Paging(Form):
    field, percent, drawn_first = "paging", 25, True

    def keywords(self) -> Keywords:
        return {
            "block_table": [("seqlens_k", "cu_seqlens_k")],
            "kv_indptr": [("kv_indices",), ("kv_last_page_len", "seqlens_k")],
            "kv_indices": [("kv_indptr",)],
            "kv_last_page_len": [("kv_indptr",)],
            "page_layout": [],
        }

    def expressible(self, named: frozenset[str]) -> Limits:
        return {"paging": ["none", *(_FORMS[x] for x in PAGED if x in named)]}

    def claimed(self, named: frozenset[str]) -> Limits:
        layout = {} if "page_layout" in named else {"page_layout": "nhd"}
        return {"paging": [_FORMS[x] for x in PAGED if x in named] or "none", **layout}

    def suits(self, pick: Picker, case: Case) -> bool:
        return allow_no_batch_axis(pick)

    def draw(self, pick: Picker, case: Case) -> Case:
        most = _MOST_UNUSED_POOL_ELEMENTS // (case.batch * case.heads_kv * case.head_dim)
        page_sizes = pick.options("page_size", _PAGE_SIZES)
        case = case.replace(
            paging=pick.on("paging", PAGINGS),
            page_size=pick.one_of(
                [each for each in page_sizes if each <= most] or [min(page_sizes)]
            ),
            page_layout=pick.field("page_layout", PAGE_LAYOUTS),
        )
        return case if case.varlen != "none" else ragged(pick, case, queries=False)

    def without(self, case: Case) -> Changes:
        keys = {"seq_k": case.max_k} if "none" in (case.varlen, case.paging) else {}
        scale = {"fp8_scale": "head"} if case.fp8_scale == "page" else {}
        return {"paging": "none", **keys, **scale}

    def elements(self, case: Case) -> int:
        dims = case.head_dim + case.value_dim
        return (case.batch + 2) * case.page_size * case.heads_kv * dims * 3
