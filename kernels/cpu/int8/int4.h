// out = finish(norm(x) @ weights.T + bias) with 4-bit weights, for the few rows of a drafter's step.
//
// Each output's weights are rounded in groups of 32 inputs, to `step * (level - zero)` with a level
// from 0 to 15. The step and the zero take a byte each, which makes 4.5 bits a weight. The inputs
// are rounded to 8 bits in the same groups, so that the product is one of integers and keeps up with memory.
#pragma once
#include "../linear.h"
#include "quantize.h"

enum {
    GROUP = 32, GROUP_WORDS = GROUP / 8, TOP_LEVEL = 15,
    ZERO_UNITS = 16,  // a zero is stored in sixteenths of a level
    INT4_ROWS = REGISTERS == 32 ? 4 : 2,
    INT4_AHEAD_BYTES = 2048,
};

typedef struct {
    uvec levels[GROUP_WORDS][2];  // byte b of word w has input 8w + b in its low half, and 8w + b + 4 in its high half
    uvec ranges;                  // four bytes: the step and the zero of the first half, and those of the second
} WeightGroup;  // of one panel

typedef struct {
    int8_t values[GROUP];
    float scale, sum;  // `sum` is of the rounded inputs, over ZERO_UNITS
} InputGroup;

INLINE int64_t group_count(const Matrix *m) { return CEIL_DIV(m->inputs, GROUP); }

// A step's byte is a float32's five low exponent bits and three mantissa bits: from 2^-31 to almost 2.
enum { STEP_SHIFT = 20, SMALLEST_STEP_BITS = 96 << 23 };
INLINE vec step_of(uvec byte) { return (vec)(byte << STEP_SHIFT | SMALLEST_STEP_BITS); }
INLINE vec clamp(vec x, float low, float high) { return vmin(vmax(x, splat(low)), splat(high)); }
INLINE vec rounded(vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
INLINE vec level_of(vec weight, vec inverse_step, vec zero) { return rounded(clamp(vfma(weight, inverse_step, zero), 0, TOP_LEVEL)); }

// One half of a panel's group, with an output in each lane. A step somewhat finer than the range asks
// for often errs less, as does a zero that is moved by the mean error, so a few of each are tried.
static void quantize_group(const vec w[GROUP], WeightGroup *to, int half) {
    vec low = {0}, high = {0}, least_error = splat(__builtin_inff());
    for (int i = 0; i < GROUP; i++) low = vmin(low, w[i]), high = vmax(high, w[i]);
    vec spanning = clamp((high - low) * (1.0f / TOP_LEVEL), 0x1p-30f, 1.75f);
    uvec nearest = ((uvec)spanning - SMALLEST_STEP_BITS + (1 << (STEP_SHIFT - 1))) >> STEP_SHIFT, best = nearest;
    for (int finer = 0; finer < 2; finer++)
        for (int side = -1; side <= 1; side++) {
            vec step = step_of(nearest - finer), inverse = 1.0f / step, squares = {0}, errors = {0};
            vec zero = TOP_LEVEL / 2.0f - (low + high) * 0.5f * inverse + side * 0.3f;
            for (int i = 0; i < GROUP; i++) {
                vec error = level_of(w[i], inverse, zero) - vfma(w[i], inverse, zero);
                squares = vfma(error, error, squares), errors += error;
            }
            vec error = (squares - errors * errors * (1.0f / GROUP)) * step * step;
            uvec units = (uvec)to_nearest(clamp((zero + errors * (1.0f / GROUP)) * (float)ZERO_UNITS, 0, 255));
            uvec is_better = (uvec)(error < least_error);
            best = (best & ~is_better) | (((nearest - finer) | units << 8) & is_better);
            least_error = vmin(least_error, error);
        }
    to->ranges = half ? to->ranges | best << 16 : best;

    vec inverse = 1.0f / step_of(best & 255), zero = to_float((ivec)(best >> 8)) * (1.0f / ZERO_UNITS);
    for (int word = 0; word < GROUP_WORDS; word++) {
        uvec levels = {0};
        UNROLL for (int i = 0; i < 8; i++)
            levels |= (uvec)to_nearest(level_of(w[8 * word + i], inverse, zero)) << (i % 4 * 8 + i / 4 * 4);
        to->levels[word][half] = levels;
    }
}

static void round_to_int4(Worker *worker, const void *arguments) {
    const Rounding *job = arguments;
    const Matrix *m = job->from;
    for (int64_t panel; claim(worker, panel_count(m), &panel);) {
        const char *from = m->panels + panel * panel_bytes(m);
        WeightGroup *to = (WeightGroup *)job->to->panels + panel * group_count(m);
        for (int64_t first = 0; first < m->inputs; first += GROUP, to++) {
            vec w[2][GROUP] = {0};
            for (int i = 0; i < MIN(GROUP, m->inputs - first); i++, from += step_bytes(m->format)) {
                __builtin_prefetch(from + GROUP * step_bytes(m->format), 0, 2);
                load_weights(m->format, from, &w[0][i], &w[1][i]);
            }
            for (int half = 0; half < 2; half++) quantize_group(w[half], to, half);
        }
    }
}

static size_t int4_scratch(const Matrix *m, int64_t rows) { return rows * group_count(m) * sizeof(InputGroup); }

static void round_inputs(const Linear *job, int64_t row, InputGroup *to) {
    typedef int8_t bytes __attribute__((vector_size(LANES)));
    int64_t width = job->matrix->inputs;
    const float *x = job->x + row * width;
    float factor = job->norm ? inverse_rms(x, width, job->epsilon) : 1;
    for (int64_t first = 0; first < width; first += GROUP, to++) {
        vec group[GROUP / LANES], largest = splat(1e-18f), sum = {0};
        UNROLL for (int i = 0; i < GROUP / LANES; i++) {
            int64_t at = first + i * LANES;
            group[i] = vload_some(x + at, width - at);
            if (job->norm) group[i] *= vload_some(job->norm + at, width - at) * factor;
            largest = vmax(largest, vabs(group[i]));
        }
        vec scale = max_across(largest, 1) * (1.0f / 127), inverse = 1.0f / scale;
        UNROLL for (int i = 0; i < GROUP / LANES; i++) {
            ivec whole = to_nearest(group[i] * inverse);
            bytes narrow = __builtin_convertvector(whole, bytes);
            __builtin_memcpy(to->values + i * LANES, &narrow, LANES);
            sum += to_float(whole);
        }
        to->scale = scale[0], to->sum = sum_across(sum, 1)[0] * scale[0] * (1.0f / ZERO_UNITS);
    }
}

// `x` is [rows, groups]. Where sums are 16 bits wide, a group's fit: 16 products of 15 by 127.
INLINE void multiply_groups(const InputGroup *x, const WeightGroup *w, int64_t groups, vec totals[][2], const int rows) {
    vec sums[INT4_ROWS][2] = {0};
    for (int64_t group = 0; group < groups; group++, x++, w++) {
        ivec dots[INT4_ROWS][2] = {0};
        UNROLL for (int line = 0; line < (int)sizeof *w; line += 64) __builtin_prefetch((const char *)w + INT4_AHEAD_BYTES + line, 0, 2);
        UNROLL for (int word = 0; word < GROUP_WORDS; word++)
            UNROLL for (int part = 0; part < 2; part++)
                UNROLL for (int half = 0; half < 2; half++) {
                    ivec levels = (ivec)(w->levels[word][half] >> 4 * part & 0x0f0f0f0f);
                    UNROLL for (int row = 0; row < rows; row++)
                        dots[row][half] = dot_bytes(dots[row][half], levels, broadcast_word(x[row * groups].values + 8 * word + 4 * part));
                }
        UNROLL for (int half = 0; half < 2; half++) {
            vec step = step_of(w->ranges >> 16 * half & 255), zero = to_float((ivec)(w->ranges >> (16 * half + 8) & 255));
            UNROLL for (int row = 0; row < rows; row++) {
                const InputGroup *own = x + row * groups;
                vec in_steps = vfma(to_float(widen(dots[row][half])), splat(own->scale), zero * -own->sum);
                sums[row][half] = vfma(in_steps, step, sums[row][half]);
            }
        }
    }
    UNROLL for (int row = 0; row < rows; row++) totals[row][0] = sums[row][0], totals[row][1] = sums[row][1];
}

// As `linear`. Every worker rounds the few inputs for itself, which is quicker than a barrier.
static void int4_linear(Worker *worker, const void *arguments) {
    const Linear *job = arguments;
    int64_t groups = group_count(job->matrix);
    InputGroup *inputs = worker->scratch;
    for (int64_t row = 0; row < job->rows; row++) round_inputs(job, row, inputs + row * groups);
    for (int64_t panel; claim(worker, panel_count(job->matrix), &panel);) {
        const WeightGroup *w = (const WeightGroup *)job->matrix->panels + panel * groups;
        for (int64_t first = 0; first < job->rows; first += INT4_ROWS) {
            int rows = MIN(INT4_ROWS, job->rows - first);
            Tile tile;
            UNROLL for (int fixed = 1; fixed <= INT4_ROWS; fixed++)  // an instance for each count keeps the sums in registers
                if (rows == fixed) multiply_groups(inputs + first * groups, w, groups, tile.sums, fixed);
            finish_tile(job, &tile, first, rows, panel);
        }
    }
}
