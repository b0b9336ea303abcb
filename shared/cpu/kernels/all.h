/* All kernels, over the primitives of one instruction set:
 *
 *   fused(a, b, c)        a * b + c
 *   larger(a, b)          by lane
 *   lane_sum(x), lane_max(x)
 *   load_f16, load_bf16   LANES values, widened
 *   load_e4m3             the same, divided by E4M3_SHRINK
 *   store_low_bytes       the low byte of each lane
 *   widen_f16(x)          the finite F16 in each lane's low half
 *   look_up_bytes(x, low, high)   for each byte of x, that byte of a table of 16
 *   look_up_halves(table, x)      table[x] by lane; it may read the next entry too
 *
 * and REGISTERS, the number of vector registers. The integer formats' steps (see MATMUL_STEP) come
 * from integer_steps.h or neon_steps.h. A set may also define
 *
 *   HAS_ARRANGE_INPUT     and arrange_input(format, info, x), which prepares a rounded block
 *   HAS_RUN_LOADS         and load_f16_run and load_e4m3_run, which widen four vectors at once
 *   HAS_SHORT_ATTENTION   if it multiplies shorts faster than floats: see short_attention.h
 *   HAS_TILE_PAIRS        if it has registers for two tiles at once */
#pragma once

#include "cpu/kernels/attention.h"
#include "cpu/kernels/encoder_attention.h"
#include "cpu/kernels/matmul.h"
#include "cpu/kernels/rows.h"

#if defined(HAS_SHORT_ATTENTION)
#include "cpu/kernels/short_attention.h"
#define ATTEND attend_either_way
#else
#define ATTEND attend_in_floats
#endif

#if defined(HAS_TILE_PAIRS)
#include "cpu/kernels/tile_pairs.h"
#define PAIR_MATMULS pair_matmuls
#else
#define PAIR_MATMULS NULL
#endif

#define KERNEL_TABLE(table_name, test)                                                             \
    {                                                                                              \
        .name = (table_name), .is_supported = (test), .sum_of_squares = sum_of_squares,            \
        .scale = scale_row, .add_scaled = add_scaled, .glu = gated_unit, .soft_cap = soft_cap,     \
        .gate = gate_row, .top_k = top_k_row, .q8_input_bytes = sizeof(Q8Input),                   \
        .quantize = quantize, .matmul = matmul, .pair_matmuls = PAIR_MATMULS,                      \
        .write_sums = write_sums, .scatter_sums = scatter_sums, .narrow_kv = narrow_kv,            \
        .attend = ATTEND, .merge = merge, .convolve = convolve, .delta_steps = delta_steps,        \
        .layer_norm = layer_norm_row, .gelu = gelu_row, .attend_encoder = attend_encoder,          \
    }
