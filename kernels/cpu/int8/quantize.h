// From float32 to 8 bits, a block of 128 inputs at a time.
//
// A block of a row, and the same block of each output's weights, is multiplied by fixed random signs
// and by a Hadamard matrix. That leaves their product unchanged and spreads an outlier over the
// block, so one scale for the block loses little and needs no calibration.
#pragma once
#include "../groups.h"
#include "dot.h"

enum {
    BLOCK = 128, BLOCK_VECTORS = BLOCK / LANES,
    STEPS = BLOCK / 4,                    // a step multiplies one word of four bytes
    INT8_ROWS = REGISTERS == 32 ? 12 : 6, // of a tile: two accumulators a row fill the register file
};

// A run is the steps that are summed before widening: step `run`, and every RUNS-th after it.
//
// A 16-bit sum takes 16 products. By Cauchy and Schwarz it is at most the product of the two norms,
// which the scales hold to 176 x 186 < 2^15; rounding adds at most 2 to each limit below. Adds wrap,
// so only the final sum has to fit. The one instruction that saturates adds two products, and any two
// such weights of one sign add up to at most 128, which times 255 fits too.
#ifdef NARROW_SUMS
enum { RUNS = 4, WEIGHT_NORM = 174, INPUT_NORM = 184 };
#else
enum { RUNS = 1 };
#endif

typedef struct {
    ivec starts[RUNS][2];  // of the sums: they cancel INPUT_OFFSET
    ivec words[STEPS][2];  // in the order in which the runs read them
    vec scales[2];
} WeightBlock;  // of one panel

typedef struct {
    uint32_t words[INT8_ROWS][STEPS];
    float scales[16];
} InputBlock;  // of one tile

static const uint64_t SIGN_BITS[2] = {0x9E3779B97F4A7C15, 0xD1B54A32D192ED03};
INLINE float sign_at(int input) { return SIGN_BITS[input / 64] >> input % 64 & 1 ? -1.0f : 1.0f; }

// Which input is in each byte. This order lets a row be packed with no shuffles.
INLINE int input_at(int step, int byte) { return (step / LANES * 4 + byte) * LANES + step % LANES; }

INLINE ivec word_of(const ivec bytes[4]) {
    return (ivec)(((uvec)bytes[0] & 255) | ((uvec)bytes[1] & 255) << 8 | ((uvec)bytes[2] & 255) << 16 | (uvec)bytes[3] << 24);
}

// The Hadamard transform, unnormalised, of `count` vectors that stand `stride` apart.
INLINE void hadamard(vec *x, const int count, const int stride) {
    UNROLL for (int span = 1; span < count; span *= 2)
        UNROLL for (int i = 0; i < count / 2; i++) {
            int low = (i / span * 2 * span + i % span) * stride, high = low + span * stride;
            vec sum = x[low] + x[high];
            x[high] = x[low] - x[high], x[low] = sum;
        }
}

INLINE vec vsqrt(vec x) {
    UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

#define SMALLEST_SCALE 1e-18f  // of a block of zeros; the product of two is still a normal number

// One row's block, which it overwrites.
INLINE void quantize_inputs(vec x[BLOCK_VECTORS], InputBlock *to, int row) {
    _Pragma("GCC unroll 32") for (int i = 0; i < BLOCK_VECTORS; i++) {
        vec signs;
        UNROLL for (int lane = 0; lane < LANES; lane++) signs[lane] = sign_at(i * LANES + lane);
        x[i] *= signs;
        UNROLL for (int span = 1; span < LANES; span *= 2) {
            UNROLL for (int lane = 0; lane < LANES; lane++) signs[lane] = lane & span ? -1.0f : 1.0f;
            x[i] = vfma(x[i], signs, partners(x[i], span));
        }
    }
    hadamard(x, BLOCK_VECTORS, 1);

    vec largest = {0};
    for (int i = 0; i < BLOCK_VECTORS; i++) largest = vmax(largest, vabs(x[i]));
    vec scale = largest * (1.0f / 127);
#ifdef NARROW_SUMS
    vec squares[2] = {0};
    UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) squares[i / 2 % 2] = vfma(x[i], x[i], squares[i / 2 % 2]);
    scale = vmax(scale, vsqrt(vmax(sum_across(squares[0], RUNS), sum_across(squares[1], RUNS))) * (1.0f / INPUT_NORM));
#endif
    scale = vmax(splat(SMALLEST_SCALE), max_across(scale, 1));
    to->scales[row] = scale[0];
    vec inverse = 1.0f / scale;
    for (int i = 0; i < BLOCK_VECTORS; i += 4) {
        ivec bytes[4];
        UNROLL for (int byte = 0; byte < 4; byte++) bytes[byte] = to_nearest(x[i + byte] * inverse);
        vstore(to->words[row] + i / 4 * LANES, (vec)((uvec)word_of(bytes) ^ INPUT_OFFSET * 0x01010101u));
    }
}

// One half of a panel's block, with an output in each lane.
static void quantize_weights(vec w[BLOCK], WeightBlock *to, int half) {
    for (int i = 0; i < BLOCK; i += 16) hadamard(w + i, 16, 1);
    for (int i = 0; i < 16; i++) hadamard(w + i, BLOCK / 16, 16);

    vec largest = {0}, scale = splat(SMALLEST_SCALE);
#ifdef NARROW_SUMS
    for (int run = 0; run < RUNS; run++)
        for (int byte = 0; byte < 4; byte += 2) {
            vec squares = {0}, pairs = {0};
            UNROLL for (int i = 0; i < STEPS / RUNS; i++) {
                vec first = w[input_at(run + RUNS * i, byte)], second = w[input_at(run + RUNS * i, byte + 1)];
                squares += vfma(first, first, second * second);
                pairs = vmax(pairs, vmax(vabs(first + second), vmax(vabs(first), vabs(second))));
            }
            largest = vmax(largest, pairs), scale = vmax(scale, vsqrt(squares) * (1.0f / WEIGHT_NORM));
        }
#else
    for (int i = 0; i < BLOCK; i += 2) largest = vmax(largest, vmax(vabs(w[i]), vabs(w[i + 1])));
#endif
    scale = vmax(scale, largest * (1.0f / 127));
    to->scales[half] = scale * (1.0f / BLOCK);  // the two transforms each lengthen a block by its square root

    vec inverse = 1.0f / scale;
    ivec offsets = (ivec)(INPUT_OFFSET * 0x01010101u + (uvec){0});
    for (int run = 0; run < RUNS; run++) {
        ivec excess = {0};
        UNROLL for (int i = 0; i < STEPS / RUNS; i++) {
            ivec bytes[4];
            UNROLL for (int byte = 0; byte < 4; byte++) bytes[byte] = to_nearest(w[input_at(run + RUNS * i, byte)] * inverse);
            ivec word = to->words[run * (STEPS / RUNS) + i][half] = word_of(bytes);
            excess = dot_bytes(excess, offsets, word);
        }
#ifdef NARROW_SUMS
        to->starts[run][half] = (ivec)X86(sub_epi16)((native){0}, (native)excess);
#else
        to->starts[run][half] = -excess;
#endif
    }
}

INLINE int64_t block_count(int64_t inputs) { return CEIL_DIV(inputs, BLOCK); }

// `to` is [blocks].
static void quantize_panel(const Matrix *m, int64_t panel, WeightBlock *to) {
    for (int64_t first = 0; first < m->inputs; first += BLOCK, to++) {
        vec w[2][BLOCK], group[2][GROUP];
        for (int start = 0; start < BLOCK; start += GROUP) {
            load_group(m, panel, (first + start) / GROUP, group);
            for (int i = 0; i < GROUP; i++) w[0][start + i] = group[0][i] * sign_at(start + i), w[1][start + i] = group[1][i] * sign_at(start + i);
        }
        for (int half = 0; half < 2; half++) quantize_weights(w[half], to, half);
    }
}

static void round_to_int8(Worker *worker, const void *arguments) {
    const Rounding *job = arguments;
    for (int64_t panel; claim(worker, panel_count(job->from), &panel);)
        quantize_panel(job->from, panel, (WeightBlock *)job->to->panels + panel * block_count(job->from->inputs));
}

typedef struct {
    const float *gain;  // NULL for no norm
    const float *bias;  // LayerNorm has one, and RMSNorm has none
    float epsilon;
} Norm;

INLINE size_t input_bytes(int64_t rows, int64_t width) { return CEIL_DIV(rows, INT8_ROWS) * block_count(width) * sizeof(InputBlock); }

static void quantize_row(const float *x, const Matrix *m, Norm norm, InputBlock *to, int row) {
    const int64_t width = m->inputs;
    vec mean = {0}, factor = {0};
    if (norm.bias) {
        for (int64_t i = 0; i < width; i += LANES) mean += vload_some(x + i, width - i);
        mean = sum_across(mean, 1) / (float)width;
    }
    if (norm.gain) {
        int64_t i = 0;
        for (; i + LANES <= width; i += LANES) factor = vfma(vload(x + i) - mean, vload(x + i) - mean, factor);
        for (; i < width; i++) factor[0] += (x[i] - mean[0]) * (x[i] - mean[0]);
        factor = 1.0f / vsqrt(sum_across(factor, 1) / (float)width + norm.epsilon);
    }
    for (int64_t first = 0; first < width; first += BLOCK, to++) {
        vec block[BLOCK_VECTORS];
        for (int i = 0; i < BLOCK_VECTORS; i++) {
            int64_t at = first + i * LANES;
            block[i] = load_columns(x, width, m->order, at);
            if (norm.gain) block[i] = (block[i] - mean) * factor * load_columns(norm.gain, width, m->order, at);
            if (norm.bias) block[i] += load_columns(norm.bias, width, m->order, at);
        }
        quantize_inputs(block, to, row);
    }
}

// From [rows, the matrix's inputs] to [tiles, blocks], normalising on the way. The last row is repeated to fill its tile.
static void quantize_rows(Worker *worker, const float *x, int64_t rows, const Matrix *m, Norm norm, InputBlock *to) {
    for (int64_t tile; claim(worker, CEIL_DIV(rows, INT8_ROWS), &tile);)
        for (int row = 0; row < INT8_ROWS; row++)
            quantize_row(x + MIN(tile * INT8_ROWS + row, rows - 1) * m->inputs, m, norm, to + tile * block_count(m->inputs), row);
}
