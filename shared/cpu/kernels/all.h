/* All kernels, over the primitives of one instruction set:
 *
 *   fused(a, b, c)        a * b + c
 *   larger(a, b)          by lane
 *   lane_sum(x), lane_max(x)
 *   load_f16, load_bf16   LANES values, widened
 *   load_e4m3             the same, divided by E4M3_SHRINK
 *   store_low_bytes       the low byte of each lane
 *   fp4_to_bytes(x)       FP4_BYTES[b] for each byte b of x
 *   dot_bytes(start, w, codes)    start + each lane's 16 unsigned bytes in w[0..3] times 16 codes
 *   dot_small_bytes               the same where no byte is above 31
 *
 * and REGISTERS, the number of vector registers. */
#pragma once

#include "cpu/kernels/attention.h"
#include "cpu/kernels/delta.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/rows.h"

#define KERNEL_TABLE(table_name, test)                                                             \
    {                                                                                              \
        .name = (table_name), .is_supported = (test), .sum_of_squares = sum_of_squares,            \
        .scale = scale_row, .gate = gate_row, .top_k = top_k_row, .quantize = quantize,            \
        .product = product, .narrow_kv = narrow_kv, .attend = attend, .merge = merge,              \
        .convolve = convolve, .delta_step = delta_step,                                            \
    }
