"""What a report may rightly say of each planted fault. Each is read from the fault's source."""

from typing import NamedTuple

#: To blame one of these is to name a mechanism. The other properties only say what was compared.
MECHANISMS = (
    *("stale", "repeat", "graphs", "freed", "guards", "padding", "inputs", "offsets"),
    "spare-room",
)
_MASKS = "causal window_left window_right mask bias"
_WINDOWS = "causal window_left window_right"


class Truth(NamedTuple):
    """Each field holds names, with spaces between them."""

    features: str = ""  # that it can be said to need
    mechanisms: str = ""
    kinds: str = "wrong nan"
    shortcuts: str = ""  # fields of the arithmetic, if it is only imprecise


def _rounding(shortcuts: str) -> Truth:
    return Truth(kinds="imprecise", shortcuts=shortcuts)


TRUTHS = {
    "dropout_same_for_each_head": Truth("dropout_p gqa"),
    "dropout_same_for_each_batch": Truth("dropout_p"),
    "dropout_same_for_each_tile": Truth("dropout_p"),
    "dropout_ignores_seed": Truth("dropout_p"),
    "dropout_differs_in_backward": Truth("dropout_p"),
    "dropout_spoils_dq": Truth("dropout_p"),
    "sink_counted_in_each_split": Truth("sink_logits num_splits"),
    "split_count_becomes_0": Truth("num_splits"),
    "masked_first_tile_gives_nan": Truth(_MASKS),
    "empty_sequence_takes_a_key": Truth("varlen"),
    "empty_split_has_weight": Truth(f"num_splits {_MASKS}"),
    "diagonal_off_beside_empty_rows": Truth("causal"),
    "finite_mask_value": Truth(f"scale {_MASKS}"),
    "maximum_before_scale": Truth("scale"),
    "softcap_overflows": Truth("softcap scale"),
    "low_scores_give_nan_dq": Truth("scale"),
    "fp8_has_no_sink_variant": Truth("fp8 sink_tokens window_left", kinds="error"),
    "lse_changes_base": Truth("num_splits"),
    "descale_by_query_head": Truth("fp8 gqa"),
    "descale_outside_softcap": Truth("fp8 softcap"),
    "bias_narrowed": _rounding("rounded_bias"),
    "batch_offset_int32": Truth(mechanisms="offsets"),
    "head_offset_uint32": Truth(mechanisms="offsets"),
    "token_offset_int32_in_backward": Truth(mechanisms="offsets"),
    "page_offset_int32": Truth("paging", "offsets"),
    "page_offset_uint32": Truth("paging", "offsets"),
    "grid_too_large": Truth("gqa", kinds="error"),
    "mask_row_offset_int32": Truth("mask", "offsets"),
    "bias_head_offset_uint32": Truth("bias", "offsets"),
    "table_row_offset_int16": Truth("paging", "offsets"),
    "output_offset_int32": Truth(mechanisms="offsets"),
    "spare_queries_reach_dk": Truth("varlen", "spare-room"),
    "one_sequence_fills_the_buffer": Truth("varlen", "spare-room"),
    "lengths_taken_from_max_seqlen": Truth("paging", "spare-room"),
    "last_pages_run_to_the_end": Truth("paging", "spare-room"),
    "future_sink_tokens": Truth(f"sink_tokens {_WINDOWS}"),
    "right_window_from_left": Truth(_WINDOWS),
    "wide_window_dropped": Truth(_WINDOWS),
    "one_query_skips_mask": Truth(_WINDOWS),
    "window_ends_early_in_dk": Truth(_WINDOWS),
    "stale_tile_race": Truth(mechanisms="repeat", kinds="wrong nondeterministic"),
    "lost_update_in_dq": Truth(mechanisms="repeat", kinds="wrong nondeterministic"),
    "splits_merge_in_any_order": Truth("num_splits", "repeat", "nondeterministic"),
    "dq_added_with_atomics": Truth(mechanisms="repeat", kinds="nondeterministic"),
    "hangs_on_skipped_tile": Truth(f"gqa {_WINDOWS}", kinds="hang"),
    "plan_misses_scale": Truth("scale", "stale"),
    "plan_misses_window": Truth(_WINDOWS, "stale"),
    "plan_misses_lengths": Truth("varlen", "stale"),
    "plan_misses_strides": Truth("layouts", "stale", "wrong nan error"),
    "keys_cached_by_address": Truth(mechanisms="stale"),
    "lse_kept_in_workspace": Truth("causal scale", "stale"),
    "output_buffer_reused": Truth(mechanisms="stale"),
    "gqa_bias_gradient": Truth("gqa bias"),
    "varlen_lse_padded": Truth("varlen", kinds="shape"),
    "dout_taken_for_contiguous": Truth("layouts"),
    "v_batch_stride_from_k": Truth("layouts"),
    "broadcast_heads_see_future": Truth("layouts causal gqa"),
    "keys_past_the_end": Truth(),
    "nan_at_dims_8_mod_16": Truth(),
    "wide_heads_misdispatched": Truth("gqa"),
    "split_prefill_loses_keys": Truth("num_splits paging varlen"),
    "full_last_page_dropped": Truth("paging window_left"),
    "one_key_of_thousands": Truth(),
    "one_key_of_thousands_in_dq": Truth(),
    "page_tail_leaks": Truth("paging", "padding"),
    "unreferenced_page_leaks": Truth("paging", "padding"),
    "padding_leaks_into_dq": Truth("varlen", "padding"),
    "reads_past_row_end": Truth("layouts", "guards"),
    "reads_past_sink_logits": Truth("sink_logits", "guards"),
    "varlen_sink_logits_out_of_bounds": Truth("sink_logits varlen", "guards"),
    "empty_rows_unwritten": Truth(_MASKS, "freed"),
    "unseen_keys_unwritten": Truth(_MASKS, "freed"),
    "lse_not_written_back": Truth("gqa", "freed"),
    "masks_bias_in_place": Truth("bias causal", "inputs", "overwrite"),
    "clears_page_tails": Truth("paging", "inputs", "overwrite"),
    "writes_beside_query": Truth("layouts", "guards inputs", "overwrite"),
    "writes_past_output": Truth(mechanisms="guards", kinds="overwrite"),
    "lse_gradient_has_wrong_sign": Truth(),
    "lse_gradient_misses_dk": Truth(),
    "lse_gradient_ignored_if_causal": Truth("causal"),
    "undeclared_eager": _rounding("scores"),
    "undeclared_prescaled": _rounding("prescaled"),
    "undeclared_truncating": _rounding("rounding"),
    "undeclared_flushing": _rounding("flush_subnormals"),
    "undeclared_bias_in_base_2": _rounding("rounded_bias"),
    "undeclared_narrow_accumulator": _rounding("accumulator"),
    "last_partition_lost": Truth(),
    "partition_reads_earlier_keys": Truth(),
    "scale_slightly_off": Truth("scale"),
    "epsilon_in_denominator": Truth(),
}
