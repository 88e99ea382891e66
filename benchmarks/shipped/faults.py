"""Model-written faults for the source of liger-kernel 0.8.7, fla-core 0.6.2 and JAX 0.11.2.

They were written without sight of the judge or its cases. None adds or removes a line, so that the other kernels of
the file stay in Triton's cache.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    kernel: str
    module: str
    label: str
    old: str
    new: str
    at: tuple[int, int] = (1, 1)  # which occurrence of `old` to replace, of how many

    @property
    def name(self):
        return f"{self.kernel}.{self.label}"


# (kernel, module) -> [(label, old, new[, at])]
_TABLE = {
    ("liger_rms_norm", "liger_kernel.ops.rms_norm"): [
        ("eps_outside_root", "rsqrt(mean_square + eps)", "1 / (tl.sqrt(mean_square) + eps)", (1, 2)),
        ("remainder_rows_dropped", "math.ceil(n_rows / sm_count)", "max(n_rows // sm_count, 1)"),
        ("mean_over_block", "axis=0) / n_cols", "axis=0) / BLOCK_SIZE"),
        ("no_projection", "dX_row += (rstd_row) *", "dX_row += 0.0 *"),
    ],
    ("liger_layer_norm", "liger_kernel.ops.layer_norm"): [
        ("padding_in_variance", "tl.where(mask, X_centered, 0.0)", "X_centered"),
        ("no_mean_term", "c1 + c2)", "c1)"),
        ("bf16_bias_sum", "db_row += db", "db_row = (db_row + db).to(tl.bfloat16).to(tl.float32)"),
        ("only_128_partial_sums", "_DW.sum(", "_DW[:128].sum("),
    ],
    ("liger_group_norm", "liger_kernel.ops.group_norm"): [
        ("store_for_atomic", "tl.atomic_add(DW_ptr", "tl.store(DW_ptr"),
        ("variance_not_centred", " - (m * m)", ""),
        ("uninitialised_bias_sum", "DB = torch.zeros(", "DB = torch.empty("),
    ],
    ("liger_swiglu", "liger_kernel.ops.swiglu"): [
        ("up_gradient_1.5_percent", "db_row = dc_row", "db_row = 1.015 * dc_row.to(tl.float32)", (1, 2)),
        ("truncating_cast", ".cast(b_row.dtype)", ".cast(b_row.dtype, fp_downcast_rounding='rtz')", (1, 2)),
    ],
    ("liger_geglu", "liger_kernel.ops.geglu"): [
        ("cubic_slope_lacks_3", "3 * 0.044715 * a_row", "0.044715 * a_row"),
        ("wrong_constant", "0.7978845608028654", "0.7071067811865476", (1, 2)),
        ("last_column_masked", "col_offsets < n_cols", "col_offsets < n_cols - 1", (2, 2)),
    ],
    ("liger_softmax", "liger_kernel.ops.softmax"): [
        ("padding_is_zero", 'other=-float("inf")', "other=0.0", (1, 3)),
        ("no_dot_term", "y * (dy - dot)", "y * dy"),
    ],
    ("liger_cross_entropy", "liger_kernel.ops.cross_entropy"): [
        ("no_rescale", "d = d * scale", "d = d"),
        ("ignored_rows_keep_logits", "0.0, mask=X_offsets < n_cols", "0.0, mask=X_offsets < 0"),
        ("partial_tile_dropped", "range(0, n_cols,", "range(0, max(n_cols - BLOCK_SIZE + 1, 1),", (2, 4)),
    ],
    ("liger_cross_entropy_mean", "liger_kernel.ops.cross_entropy"): [
        ("mean_counts_padding", "target_mask.sum().item()", "target.numel()"),
        ("label_gradient_2_percent", "dx_y = softmax_X_y_m1", "dx_y = 0.98 * softmax_X_y_m1"),
    ],
    ("liger_kl_div", "liger_kernel.ops.kl_div"): [
        ("last_tile_only", "loss_sum += ", "loss_sum = "),
        ("cotangent_ignored", "res = res * g", "pass"),
    ],
    ("liger_linear_cross_entropy", "liger_kernel.ops.fused_linear_cross_entropy"): [
        ("mean_over_chunk", "n_non_ignore=total_n_non_ignore", "n_non_ignore=end_idx - start_idx"),
        ("partial_chunk_dropped", "triton.cdiv(BT, chunk_size)", "BT // chunk_size"),
    ],
    ("fla_rms_norm", "fla.modules.norm.layernorm"): [
        ("rows_counted_twice", "m_o[:, None], b_dy * b_xhat", "m_t[:, None], b_dy * b_xhat"),
        ("projection_lacks_weight", "b_xhat * b_wdy, axis=1", "b_xhat * b_dy, axis=1", (2, 2)),
    ],
    ("fla_layer_norm", "fla.modules.norm.layernorm"): [
        ("wide_rows_mean_term_sign", "b_c1 + b_c2", "b_c1 - b_c2"),
        ("wide_rows_weight_twice", "b_dw += b_dy", "b_dw += b_wdy"),
        ("wide_rows_truncating_cast", "'rtne'", "'rtz'"),
    ],
    ("fla_swiglu", "fla.modules.activations.ops"): [
        ("silu_for_gate", "b_x * (1.0 - b_s)) * b_y", "b_xs * (1.0 - b_s)) * b_y"),
    ],
    ("fla_l2norm", "fla.modules.norm.l2norm"): [
        ("eps_outside_root", "tl.sqrt(tl.sum(b_x * b_x, 1) + eps)", "(tl.sqrt(tl.sum(b_x * b_x, 1)) + eps)"),
        ("gradient_1.2_percent", "b_dx.to(", "(1.012 * b_dx).to("),
    ],
    ("fla_cross_entropy", "fla.modules.fused_cross_entropy.ops"): [
        ("splits_merged_by_maximum", "b_max + log(", "b_max + 0.0 * log("),
        ("first_cotangent_for_all", "dloss + i_n * s_dloss", "dloss"),
        ("first_label_of_tile_missed", "b_target >= i_v", "b_target > i_v"),
    ],
    ("fla_chunk_gla", "fla.ops.common.chunk_h"): [
        ("state_lasts_one_chunk", "tl.dot(b_k, b_v, b_h)", "tl.dot(b_k, b_v)"),
    ],
    ("fla_chunk_gla", "fla.ops.gla.chunk"): [
        ("gate_gradient_lacks_decay", "b_dgk *= exp2(b_gn)", "pass"),
        ("key_gradient_lacks_diagonal", "o_i[:, None] <= j", "o_i[:, None] < j"),
    ],
    ("fla_chunk_simple_gla", "fla.ops.common.chunk_h"): [
        ("decay_one_step_off", "(tl.arange(0, BT) + 1)", "tl.arange(0, BT)", (1, 2)),
        ("state_gradient_lost", "b_do.to(b_q.dtype), b_dh)", "b_do.to(b_q.dtype))"),
    ],
    ("fla_recurrent_simple_gla", "fla.ops.common.fused_recurrent"): [
        ("bf16_state", "b_h * exp(b_g)", "(b_h * exp(b_g)).to(tl.bfloat16).to(tl.float32)", (1, 2)),
        ("value_gradient_2_percent", "b_dv.to(", "(1.02 * b_dv).to("),
    ],
    ("pallas_mha", "jax.experimental.pallas.ops.gpu.attention"): [
        ("output_not_rescaled", "correction[:, None] * o_prev", "o_prev"),
        ("key_gradient_2_percent", "ds * sm_scale", "ds * sm_scale * 1.02", (1, 2)),
        ("query_loop_ends_early", "pl.cdiv(kv_seq_len, block_kv_dq)", "max(kv_seq_len // block_kv_dq - 1, 1)"),
    ],
    ("pallas_mha_causal", "jax.experimental.pallas.ops.gpu.attention"): [
        ("sum_not_rescaled", "correction * l_prev", "l_prev"),
        ("query_mask_off_by_one", ">= span_k", "> span_k", (3, 3)),
        ("bf16_value_gradient", "return dv, dk", "return dv.astype(v.dtype).astype(dk.dtype), dk"),
    ],
    ("pallas_rms_norm", "jax.experimental.pallas.ops.gpu.rms_norm"): [
        ("last_tile_only", "acc + a * a", "a * a"),
        ("remainder_rows_dropped", "pl.cdiv(m, block_m)", "max(m // block_m, 1)"),
    ],
    ("pallas_layer_norm", "jax.experimental.pallas.ops.gpu.layer_norm"): [
        ("weight_gradient_not_centred", "(a - mean[:, None])", "a"),
        ("unbiased_variance", "var /= n_col", "var /= max(n_col - 1, 1)"),
    ],
    ("pallas_softmax", "jax.experimental.pallas.ops.gpu.softmax"): [
        ("maximum_not_subtracted", "(row - row_max)", "row"),
        ("base_two_without_rescale", "jnp.exp(", "jnp.exp2("),
    ],
}

FAULTS = {fault.name: fault for fault in (Fault(*where, *row) for where, rows in _TABLE.items() for row in rows)}
