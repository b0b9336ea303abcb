/* What the CPU's kernels round inside, on codes that no encoder of ours would write, against sums
 * in doubles. coppice-check's bounds for these operations must also allow for rounded inputs. */
#include "base/floats.h"
#include "base/random.h"
#include "cpu/cpu.h"
#include "cpu/internal.h"
#include "model/load.h"
#include "tests/unit/unit.h"

enum { DIM = 2 * PIECE, QUERIES = 13, PAGE_CODES = PAGE_TOKENS * DIM };

static void for_each_set(void (*check)(Cpu *cpu, int variant), int variant) {
    for (int i = 0; cpu_kernel_names(i); i++) {
        Backend *backend = cpu_backend_open(cpu_kernel_names(i), 1, &(Error){0});
        check((Cpu *)backend, variant);
        backend->close(backend);
    }
}

static uint8_t signed_code(Random *random, int largest) {
    return (uint8_t)(random_below(random, largest + 1) | random_below(random, 2) << 7);
}

typedef uint8_t Pages[SEGMENT_PAGES][2][PAGE_CODES];

static double key_at(Pages pages, int token, int i) {
    return e4m3_to_float(pages[token / PAGE_TOKENS][0][i * PAGE_TOKENS + token % PAGE_TOKENS]);
}

static double value_at(Pages pages, int token, int i) {
    int at = (i / PIECE * PAGE_TOKENS + token % PAGE_TOKENS) * PIECE + i % PIECE;
    return e4m3_to_float(pages[token / PAGE_TOKENS][1][at]);
}

static void attend_in_doubles(Pages pages, const float *query, double *out) {
    double total = 0;
    memset(out, 0, DIM * sizeof *out);
    for (int token = 0; token < SEGMENT_TOKENS; token++) {
        double score = 0;
        for (int i = 0; i < DIM; i++)
            score += query[i] * key_at(pages, token, i) / E4M3_SHRINK;
        total += exp(score);
        for (int i = 0; i < DIM; i++)
            out[i] += exp(score) * value_at(pages, token, i);
    }
    for (int i = 0; i < DIM; i++)
        out[i] /= total;
}

/* One query, and the first page, are all at their largest: the most that a sum can reach. */
static void check_attention(Cpu *cpu, int largest_code) {
    static Pages pages;
    static SegmentScratch scratch;
    Random random = {.seed = largest_code};
    float largest = e4m3_to_float((uint8_t)largest_code), queries[QUERIES][DIM];
    Segment segment = {KV_FP8, DIM, QUERIES, .queries = queries[0]};
    for (int page = 0; page < SEGMENT_PAGES; page++) {
        segment.blocks[page] = pages[page];
        for (int i = 0; i < 2 * PAGE_CODES; i++)
            pages[page][i % 2][i / 2] = page ? signed_code(&random, largest_code) : largest_code;
    }
    for (int q = 0; q < QUERIES; q++) {
        segment.ends[q] = SEGMENT_TOKENS;
        for (int i = 0; i < DIM; i++)
            queries[q][i] =
                (q ? random_between(&random, -0.4f, 0.4f) : 0.05f) * E4M3_SHRINK / largest;
    }
    float sums[QUERIES][DIM], tops[QUERIES], totals[QUERIES];
    cpu->kernels->attend(&segment, &scratch, &(PartialSoftmax){sums[0], tops, totals});
    for (int q = 0; q < QUERIES; q++) {
        double expected[DIM];
        attend_in_doubles(pages, queries[q], expected);
        for (int i = 0; i < DIM; i++)
            ck_assert_double_eq_tol(sums[q][i] / totals[q] * E4M3_SHRINK, expected[i],
                                    5e-4 * largest);
    }
}

static const int largest_codes[] = {0x05, 0x0F, 0x38, 0x47, 0x7E};

TEST_EACH(a_whole_fp8_segment_keeps_its_precision_at_any_size, COUNT_OF(largest_codes)) {
    for_each_set(check_attention, largest_codes[_i]);
}

/* The same numbers times a power of two, in F16. If `outlier` is set, so large is one dimension of
 * the keys, which the queries ignore. */
static void check_f16_attention(Cpu *cpu, int exponent, float outlier) {
    enum { LARGEST_CODE = 0x3F }; /* 1.875 */
    static Pages pages;
    static uint16_t halves[SEGMENT_PAGES][2][PAGE_CODES];
    static SegmentScratch scratch;
    Random random = {.seed = 1};
    float size = ldexpf(1, exponent), queries[QUERIES][DIM], scaled[QUERIES][DIM];
    Segment segment = {KV_F16, DIM, QUERIES, .queries = scaled[0]};
    for (int page = 0; page < SEGMENT_PAGES; page++) {
        segment.blocks[page] = halves[page];
        for (int i = 0; i < 2 * PAGE_CODES; i++) {
            uint8_t code = page ? signed_code(&random, LARGEST_CODE) : LARGEST_CODE;
            pages[page][i % 2][i / 2] = code;
            halves[page][i % 2][i / 2] = f16_from_float(e4m3_to_float(code) * size);
        }
        for (int token = 0; outlier && token < PAGE_TOKENS; token++)
            halves[page][0][token] = f16_from_float(outlier);
    }
    for (int q = 0; q < QUERIES; q++) {
        segment.ends[q] = SEGMENT_TOKENS;
        for (int i = 0; i < DIM; i++) {
            float x = outlier && !i ? 0 : q ? random_between(&random, -0.2f, 0.2f) : 0.03f;
            queries[q][i] = x * E4M3_SHRINK;
            scaled[q][i] = x / size;
        }
    }
    float sums[QUERIES][DIM], tops[QUERIES], totals[QUERIES];
    cpu->kernels->attend(&segment, &scratch, &(PartialSoftmax){sums[0], tops, totals});
    for (int q = 0; q < QUERIES; q++) {
        double expected[DIM];
        attend_in_doubles(pages, queries[q], expected);
        for (int i = 0; i < DIM; i++)
            ck_assert_double_eq_tol(sums[q][i] / totals[q] / size, expected[i], 5e-4);
    }
    for (segment.query_count = 1; segment.query_count < 6; segment.query_count++) {
        float few[QUERIES][DIM];
        cpu->kernels->attend(&segment, &scratch, &(PartialSoftmax){few[0], tops, totals});
        ck_assert_mem_eq(few, sums, segment.query_count * sizeof *few);
    }
}

static void check_f16_size(Cpu *cpu, int exponent) {
    check_f16_attention(cpu, exponent, 0);
}

static void check_f16_outlier(Cpu *cpu, int outlier) {
    check_f16_attention(cpu, 0, (float)outlier);
}

TEST(a_whole_f16_segment_keeps_its_precision_at_any_size) {
    for (int exponent = -14; exponent < 16; exponent += 6)
        for_each_set(check_f16_size, exponent);
}

TEST(a_large_dimension_of_f16_keys_costs_the_others_nothing) {
    for_each_set(check_f16_outlier, 600);
}

/* A piece's scale must come from every byte of a vector. A zero query gives the values' sum. */
static void check_outlier(Cpu *cpu, int outlier) {
    enum { SMALL = 0x38, STRIDE = 33 }; /* 1.0; odd, so the places cover two vectors of any width */
    static Pages pages;
    static SegmentScratch scratch;
    const float query[DIM] = {0};
    Segment segment = {KV_FP8, DIM, 1, query, .ends = {SEGMENT_TOKENS}};
    for (int page = 0; page < SEGMENT_PAGES; page++)
        segment.blocks[page] = pages[page];
    for (int i = 0; i < 128; i++) {
        int at = i * STRIDE % (PIECE * PIECE);
        memset(pages, SMALL, sizeof pages);
        pages[0][1][at] = (uint8_t)outlier;
        float sums[DIM], top, total;
        cpu->kernels->attend(&segment, &scratch, &(PartialSoftmax){sums, &top, &total});
        ck_assert_float_eq_tol(sums[at % PIECE] * E4M3_SHRINK,
                               SEGMENT_TOKENS - 1 + e4m3_to_float((uint8_t)outlier), 0.01f);
    }
}

TEST(a_lone_large_value_is_kept_wherever_it_lies) {
    for_each_set(check_outlier, 0x70);
    for_each_set(check_outlier, 0xF0);
}

/* Each token is one column of the identity, so the product reads the weights back. */
static void check_nvfp4(Cpu *cpu, int largest_code) {
    enum { ROWS = 32, COLUMNS = 128, SCALES = COLUMNS / NVFP4_BLOCK };
    static float identity[COLUMNS][COLUMNS], product[COLUMNS][ROWS];
    Random random = {.seed = largest_code};
    Band band = band_new(FORMAT_NVFP4, ROWS, COLUMNS);
    for (int i = 0; i < ROWS * COLUMNS / 2; i++)
        ((uint8_t *)band.codes)[i] = (uint8_t)random_next(&random);
    for (int i = 0; i < ROWS * SCALES; i++)
        ((uint8_t *)band.block_scales)[i] =
            i % SCALES ? random_below(&random, largest_code + 1) : largest_code;
    for (int row = 0; row < ROWS; row++)
        band.row_scales[row] = 1;
    for (int i = 0; i < COLUMNS; i++)
        identity[i][i] = 1;
    LinearOp op = {.matrix = {FORMAT_NVFP4, ROWS, COLUMNS,
                              xaligned(cpu_matrix_bytes(FORMAT_NVFP4, ROWS, COLUMNS))},
                   .rows = COLUMNS,
                   .input = identity[0],
                   .output = product[0]};
    cpu_write_band(&cpu->backend, &op.matrix, 0, &band);
    cpu_linear(cpu, &op);

    float largest = 6 * e4m3_to_float((uint8_t)largest_code), weights[COLUMNS];
    for (int row = 0; row < ROWS; row++) {
        band_decode_row(&band, row, weights);
        for (int i = 0; i < COLUMNS; i++) {
            bool is_exact = fabsf(weights[i]) >= 0x1p-10f * largest;
            ck_assert_float_eq_tol(product[i][row], weights[i],
                                   is_exact ? 1e-6f * fabsf(weights[i]) : 0x1p-13f * largest);
        }
    }
    free(op.matrix.data);
    band_free(&band);
}

TEST_EACH(nvfp4_weights_keep_their_values_at_any_scale, COUNT_OF(largest_codes)) {
    for_each_set(check_nvfp4, largest_codes[_i]);
}

/* Sums of 16 bits are fullest when every code, factor and input is at an end of its range. */
static void check_full_sums(Cpu *cpu, int format) {
    enum { ROWS = 4, COLUMNS = 256, TOKENS = 5, Q6_FACTORS_AT = 192, Q6_SCALE_AT = 208 };
    static const uint16_t ones[] = {0x3C00, 0x3C00};
    size_t bytes = format_code_bytes(format, COLUMNS);
    Band band = band_new(format, ROWS, COLUMNS);
    for (int row = 0; row < ROWS; row++) {
        uint8_t *block = memset((uint8_t *)band.codes + row * bytes, row % 2 ? 0xFF : 0, bytes);
        if (format == FORMAT_Q6_K) {
            memset(block + Q6_FACTORS_AT, row / 2 ? 0x80 : 0x7F, Q6_SCALE_AT - Q6_FACTORS_AT);
            memcpy(block + Q6_SCALE_AT, ones, sizeof *ones);
        } else {
            const FormatInfo *info = format_info(format);
            for (size_t at = 0; at < bytes; at += info->block_bytes)
                memcpy(block + at, ones, info->lead ? sizeof *ones : sizeof ones);
        }
    }
    float input[TOKENS][COLUMNS], product[TOKENS][ROWS], weights[COLUMNS];
    for (int i = 0; i < TOKENS * COLUMNS; i++)
        input[i / COLUMNS][i % COLUMNS] = i / COLUMNS % 2 ? -127 : 127;
    LinearOp op = {{format, ROWS, COLUMNS, xaligned(cpu_matrix_bytes(format, ROWS, COLUMNS))},
                   input[0],
                   .output = product[0]};
    cpu_write_band(&cpu->backend, &op.matrix, 0, &band);
    for (op.rows = 1; op.rows <= TOKENS; op.rows++) {
        cpu_linear(cpu, &op);
        for (int i = 0; i < op.rows * ROWS; i++) {
            band_decode_row(&band, i % ROWS, weights);
            float expected = COLUMNS * weights[0] * input[i / ROWS][0];
            ck_assert_float_eq_tol(product[i / ROWS][i % ROWS], expected,
                                   1 + 1e-6f * fabsf(expected));
        }
    }
    free(op.matrix.data);
    band_free(&band);
}

static const Format short_sum_formats[] = {FORMAT_Q4_0, FORMAT_Q5_0, FORMAT_Q4_K, FORMAT_Q5_K,
                                           FORMAT_Q6_K};

TEST_EACH(sums_of_16_bits_never_overflow, COUNT_OF(short_sum_formats)) {
    for_each_set(check_full_sums, short_sum_formats[_i]);
}

enum { Q8_SAMPLES = 256 };

/* Row r of the weights has the signs of token r, at an end of their range: the fullest sums.
 * Returns each token's error in that product. */
static void multiply_by_own_signs(Cpu *cpu, float input[Q8_SAMPLES][Q8_BLOCK], double *errors) {
    static float product[Q8_SAMPLES][Q8_SAMPLES];
    Band band = band_new(FORMAT_Q8, Q8_SAMPLES, Q8_BLOCK);
    int8_t(*weights)[Q8_BLOCK] = band.codes;
    for (int r = 0; r < Q8_SAMPLES; r++) {
        ((uint16_t *)band.block_scales)[r] = f16_from_float(1);
        for (int i = 0; i < Q8_BLOCK; i++)
            weights[r][i] = (input[r][i] < 0) == r % 2 ? INT8_MAX : INT8_MIN;
    }
    LinearOp op = {{FORMAT_Q8, Q8_SAMPLES, Q8_BLOCK,
                    xaligned(cpu_matrix_bytes(FORMAT_Q8, Q8_SAMPLES, Q8_BLOCK))},
                   input[0],
                   .output = product[0],
                   .rows = Q8_SAMPLES};
    cpu_write_band(&cpu->backend, &op.matrix, 0, &band);
    cpu_linear(cpu, &op);
    for (int r = 0; r < Q8_SAMPLES; r++) {
        errors[r] = product[r][r];
        for (int i = 0; i < Q8_BLOCK; i++)
            errors[r] -= (double)weights[r][i] * input[r][i];
    }
    free(op.matrix.data);
    band_free(&band);
}

/* Blocks of any density, with one sign or both. An overflow would be off by 512 steps or more. */
static void check_q8_sums(Cpu *cpu, int seed) {
    static float input[Q8_SAMPLES][Q8_BLOCK];
    Random random = {.seed = seed};
    for (int r = 0; r < Q8_SAMPLES; r++) {
        for (int i = 0; i < Q8_BLOCK; i++) {
            bool is_full = random_below(&random, 16) <= r / 4 % 16;
            input[r][i] = is_full ? random_between(&random, 0.95f, 1) : 0.03f;
            input[r][i] *= (seed ? random_below(&random, 2) : r / 2 % 2) ? 1 : -1;
        }
    }
    double errors[Q8_SAMPLES], coarsest_step = 8.0 / 244;
    multiply_by_own_signs(cpu, input, errors);
    for (int r = 0; r < Q8_SAMPLES; r++)
        ck_assert_double_eq_tol(errors[r] / 128, 0, Q8_BLOCK * coarsest_step / 2);
}

TEST_EACH(q8s_sums_never_overflow, 2) {
    for_each_set(check_q8_sums, _i);
}

/* Products of three uniform numbers, with an outlier, are about as heavy-tailed as activations. */
static void check_q8_rounding(Cpu *cpu, int seed) {
    static float input[Q8_SAMPLES][Q8_BLOCK];
    Random random = {.seed = seed};
    double errors[Q8_SAMPLES], squares = 0, at_8_bits = 0;
    for (int r = 0; r < Q8_SAMPLES; r++) {
        for (int i = 0; i < Q8_BLOCK; i++)
            input[r][i] = random_between(&random, -1, 1) * random_between(&random, 0, 1) *
                          random_between(&random, 0, 1);
        input[r][r % Q8_BLOCK] = 1;
        at_8_bits += (Q8_BLOCK - 1) / 12.0; /* the variance of rounding, in steps of 1 / 127 */
    }
    multiply_by_own_signs(cpu, input, errors);
    for (int r = 0; r < Q8_SAMPLES; r++)
        squares += errors[r] * errors[r];
    ck_assert_double_lt(squares, 1.25 * at_8_bits);
}

TEST(q8_rounds_heavy_tailed_inputs_about_as_finely_as_8_bits) {
    for_each_set(check_q8_rounding, 1);
}

static ExpertStack noise_stack(Cpu *cpu, Format format, int rows, int columns) {
    Matrix matrix = {format, rows, columns, xaligned(cpu_matrix_bytes(format, rows, columns))};
    noise_fill_matrix(&cpu->backend, cpu->threads, &matrix, rows);
    return (ExpertStack){.matrix = matrix};
}

/* All the rows on one thread, against one to five at a time on three. Every row chooses expert 0,
 * which so has several groups, and none chooses the last. */
static void check_experts_alone(Cpu *cpu, int format) {
    enum { ROWS = GROUP_ROWS + 7, EXPERTS = 7, CHOSEN = 3, SIZE = 256 };
    static float input[ROWS][SIZE], together[ROWS][SIZE], apart[ROWS][SIZE];
    ExpertChoice choices[ROWS][CHOSEN];
    Random random = {.seed = format};
    for (int r = 0; r < ROWS; r++) {
        for (int i = 0; i < SIZE; i++)
            input[r][i] = random_between(&random, -1, 1);
        const int experts[] = {0, 1 + r % 2, 3 + r % 3};
        for (int i = 0; i < CHOSEN; i++)
            choices[r][i] =
                (ExpertChoice){experts[(i + r / 6) % CHOSEN], random_between(&random, 0.1f, 1)};
    }
    ExpertsOp op = {.up = noise_stack(cpu, format, EXPERTS * 2 * SIZE, SIZE),
                    .down = noise_stack(cpu, format, EXPERTS * SIZE, SIZE),
                    .rows = ROWS,
                    .experts = EXPERTS,
                    .chosen = CHOSEN,
                    .choices = choices[0],
                    .input = input[0],
                    .output = together[0]};
    op.scratch = xaligned(cpu_experts_scratch_bytes(&cpu->backend, &op));
    cpu_experts(cpu, &op);

    Backend *other = cpu_backend_open(cpu->kernels->name, 3, &(Error){0});
    for (int first = 0, call = 0; first < ROWS; first += op.rows, call++) {
        op.rows = MIN(1 + call % 5, ROWS - first);
        op.choices = choices[first];
        op.input = input[first];
        op.output = apart[first];
        cpu_experts((Cpu *)other, &op);
    }
    ck_assert(all_finite(together[0], ROWS * SIZE) && together[ROWS - 1][SIZE - 1] != 0);
    ck_assert_mem_eq(apart, together, sizeof together);
    other->close(other);
    free(op.scratch);
    free(op.up.matrix.data);
    free(op.down.matrix.data);
}

static const Format expert_formats[] = {FORMAT_BF16,  FORMAT_FP8_BLOCK, FORMAT_Q8,   FORMAT_NVFP4,
                                        FORMAT_MXFP4, FORMAT_Q4_K,      FORMAT_Q5_K, FORMAT_Q6_K};

TEST_EACH(a_rows_experts_give_the_same_bits_in_any_batch, COUNT_OF(expert_formats)) {
    for_each_set(check_experts_alone, expert_formats[_i]);
}

static float *noise(size_t count) {
    Random random = {.seed = count};
    float *values = xaligned(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = random_between(&random, -1, 1);
    return values;
}

static void check_rows_alone(Cpu *cpu, int format) {
    enum { ROWS = GROUP_ROWS + 11, OUTPUTS = 75, COLUMNS = 768 };
    static float together[ROWS][OUTPUTS], apart[ROWS][OUTPUTS];
    AUTO_FREE float *input = noise((size_t)ROWS * COLUMNS);
    for (size_t r = 0; r < ROWS; r += 1 + r % 3 / 2)
        input[r * COLUMNS + r] = 100; /* a massive activation */
    LinearOp op = {noise_stack(cpu, format, OUTPUTS, COLUMNS).matrix,
                   input,
                   .bias = input,
                   .output = together[0],
                   .rows = ROWS,
                   .mode = format % 2 ? LINEAR_GELU : 0};
    cpu_linear(cpu, &op);
    op.rows = 1;
    for (int r = 0; r < ROWS; r++, op.input += COLUMNS) {
        op.output = apart[r];
        cpu_linear(cpu, &op);
    }
    ck_assert(all_finite(together[0], ROWS * OUTPUTS) && together[ROWS - 1][OUTPUTS - 1] != 0);
    ck_assert_mem_eq(apart, together, sizeof together);
    free(op.matrix.data);
}

TEST_EACH(a_rows_products_give_the_same_bits_in_any_batch, FORMAT_COUNT) {
    for_each_set(check_rows_alone, _i);
}

/* All the sequences on one thread, against each alone, in ranges of queries, on three. */
static void check_sequences_alone(Cpu *cpu, int dim) {
    enum { ROWS = 270, HEADS = 2, RANGE = 150 };
    static const int32_t starts[] = {0, 1, 22, 70, ROWS};
    size_t width = (size_t)HEADS * dim, count = ROWS * width;
    AUTO_FREE float *input = noise(3 * count);
    AUTO_FREE float *together = xcalloc(count, sizeof *together);
    AUTO_FREE float *apart = xcalloc(count, sizeof *apart);
    EncoderAttentionOp op = {input,
                             starts,
                             ROWS,
                             COUNT_OF(starts) - 1,
                             ROWS,
                             HEADS,
                             dim,
                             .rotary = input,
                             .output = together};
    cpu_encoder_attention(cpu, &op);

    Backend *other = cpu_backend_open(cpu->kernels->name, 3, &(Error){0});
    for (size_t s = 0; s + 1 < COUNT_OF(starts); s++) {
        const int32_t own[] = {0, starts[s + 1] - starts[s]};
        op = (EncoderAttentionOp){input + 3 * width * starts[s],
                                  own,
                                  own[1],
                                  1,
                                  own[1],
                                  HEADS,
                                  dim,
                                  .rotary = input + (size_t)dim * starts[s]};
        for (; op.first_query < op.rows; op.first_query += RANGE) {
            op.queries = MIN(RANGE, op.rows - op.first_query);
            op.output = apart + width * (starts[s] + op.first_query);
            cpu_encoder_attention((Cpu *)other, &op);
        }
    }
    ck_assert(all_finite(together, (int)count) && together[count - 1] != 0);
    ck_assert_mem_eq(apart, together, count * sizeof *apart);
    other->close(other);
}

TEST_EACH(an_encoders_sequence_gives_the_same_bits_in_any_batch, 2) {
    for_each_set(check_sequences_alone, _i ? 72 : 32);
}
