// out = finish(norm(x) @ weights.T + bias) with 4-bit weights, in integers.
//
// The weights are those of groups.h. The inputs are rounded to 8 bits in the same groups, so that the product
// is one of integers, and several rows cost little more than one.
#pragma once
#include "../linear.h"
#include "quantize.h"

enum {
    GROUP_WORDS = GROUP / 8,
    INT4_ROWS = REGISTERS == 32 ? 4 : 2,
    INT4_AHEAD_BYTES = 2048,
};

typedef struct {
    int8_t values[GROUP];
    float scale, sum;  // `sum` is of the rounded inputs, over ZERO_UNITS
} InputGroup;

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
            group[i] = load_columns(x, width, job->matrix->order, at);
            if (job->norm) group[i] *= load_columns(job->norm, width, job->matrix->order, at) * factor;
            largest = vmax(largest, vabs(group[i]));
        }
        vec scale = max_across(largest, 1) * (1.0f / 127), inverse = 1.0f / scale;
        UNROLL for (int i = 0; i < GROUP / LANES; i++) {
            ivec levels = to_nearest(group[i] * inverse);
            bytes narrow = __builtin_convertvector(levels, bytes);
            __builtin_memcpy(to->values + i * LANES, &narrow, LANES);
            sum += to_float(levels);
        }
        to->scale = scale[0], to->sum = sum_across(sum, 1)[0] * scale[0] * (1.0f / ZERO_UNITS);
    }
}

// `x` is [rows, groups]. Where sums are 16 bits wide, a group's fit: 16 products of 15 by 127.
INLINE void multiply_integers(const InputGroup *x, const char *const *panels, int64_t groups, vec totals[][2], const int rows, const int streams) {
    vec sums[MOST_STREAMS * INT4_ROWS][2];
    UNROLL for (int i = 0; i < streams * rows; i++) sums[i][0] = sums[i][1] = splat(0);
    for (int64_t group = 0; group < groups; group++, x++)
        UNROLL for (int stream = 0; stream < streams; stream++) {
            const WeightGroup *w = group_at(panels[stream], group, INT4);
            ivec dots[INT4_ROWS][2] = {0};
            UNROLL for (int line = 0; line < group_bytes(INT4); line += 64) {
                if (streams > 1) __builtin_prefetch((const char *)w + NEAR_BYTES + line, 0, 3);
                else __builtin_prefetch((const char *)w + INT4_AHEAD_BYTES + line, 0, 2);
            }
            UNROLL for (int word = 0; word < GROUP_WORDS; word++)
                UNROLL for (int part = 0; part < 2; part++)
                    UNROLL for (int half = 0; half < 2; half++) {
                        ivec levels = (ivec)(w->levels[word][half] >> 4 * part & 0x0f0f0f0f);
                        UNROLL for (int row = 0; row < rows; row++)
                            dots[row][half] = dot_bytes(dots[row][half], levels, broadcast_word(x[row * groups].values + 8 * word + 4 * part));
                    }
            UNROLL for (int half = 0; half < 2; half++) {
                vec step = step_of(w->ranges >> 16 * half & 255), zero = to_float((ivec)(w->ranges >> (16 * half + 8) & 255));
                UNROLL for (int row = 0, i = stream * rows; row < rows; row++, i++) {
                    const InputGroup *own = x + row * groups;
                    vec in_steps = vfma(to_float(widen(dots[row][half])), splat(own->scale), zero * -own->sum);
                    sums[i][half] = vfma(in_steps, step, sums[i][half]);
                }
            }
        }
    UNROLL for (int i = 0; i < streams * rows; i++) totals[i][0] = sums[i][0], totals[i][1] = sums[i][1];
}

// As `linear`. Every worker rounds the few inputs for itself, which is quicker than a barrier.
static void int4_linear(Worker *worker, const void *arguments) {
    const Linear *job = arguments;
    const Matrix *m = job->matrix;
    int64_t groups = group_count(m);
    InputGroup *inputs = worker->scratch;
    for (int64_t row = 0; row < job->rows; row++) round_inputs(job, row, inputs + row * groups);
    const Streams shared = share_out(m, job->rows == 1 ? streams_for(1) : 1, worker);
    for (int64_t task; claim(worker, shared.tasks, &task);) {
        const char *panels[MOST_STREAMS];
        for (int stream = 0; stream < shared.streams; stream++) panels[stream] = m->panels + panel_of(m, shared, task, stream) * panel_bytes(m);
        for (int64_t first = 0; first < job->rows; first += INT4_ROWS) {
            int rows = MIN(INT4_ROWS, job->rows - first);
            vec totals[MOST_STREAMS * INT4_ROWS][2];
            if (shared.streams > 1) multiply_integers(inputs, panels, groups, totals, 1, streams_for(1));
            else UNROLL for (int fixed = 1; fixed <= INT4_ROWS; fixed++)  // an instance for each count keeps the sums in registers
                if (rows == fixed) multiply_integers(inputs + first * groups, panels, groups, totals, fixed, 1);
            for (int64_t own = task, stream = 0; own < panel_count(m); own += shared.tasks, stream++) finish_tile(job, totals + stream, first, rows, own);
        }
    }
}

static size_t scratch_by_format(const Matrix *m, int64_t rows) { return (m->format == INT4 ? int4_scratch : linear_scratch)(m, rows); }

static void linear_by_format(Worker *worker, const void *arguments) {
    const Linear *job = arguments;
    (job->matrix->format == INT4 ? int4_linear : linear)(worker, job);
}
