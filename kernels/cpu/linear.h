// out = finish(norm(x) @ weights.T + bias), for one row or thousands.
//
// Every output is one chain of multiply-adds in input order, or for weights in groups, a chain of such
// chains. So a row's result does not depend on how many rows run with it, nor on the number of threads.
#pragma once
#include "groups.h"

enum {
    TILE_ROWS = REGISTERS == 32 ? 12 : 6,  // two accumulators a row fill the register file
    BLOCK_BYTES = 192 << 10,               // the rows that share a pass over the weights stay in L2
    MIN_BLOCK_TILES = 4,
    MOST_STREAMS = 4, LEAST_TASKS = 4,     // for each worker, if a task has several streams
    // Up to this many rows a product waits on memory, and on Zen 3 does best with a short prefetch into L1.
    // With more, loads are too far apart to keep memory busy, and a long one into L2 does. On Zen 5,
    // which has AVX-512, the long one is a quarter faster even for one row.
    STREAMING_ROWS = LANES == 16 ? 0 : 3, NEAR_BYTES = 512, FAR_BYTES = 4096,
};
enum { STORE, ADD, GELU_TANH };  // a gated matrix always finishes with SwiGLU

typedef struct {
    const Matrix *matrix;
    const float *x;  // [rows, inputs]
    float *out;      // [rows, outputs]
    int64_t rows, finish;
    const float *norm;  // RMSNorm weights to apply to x first, or NULL
    float epsilon;
} Linear;

// A row's inputs for one group of weights, each times the unit of its field.
typedef struct {
    float values[GROUP];
    float sum;  // of the inputs as they were, negated
} GroupInputs;

INLINE int64_t row_floats(const Matrix *m) { return has_groups(m->format) ? group_count(m) * (GROUP + 1) : padded_depth(m); }
static int64_t most_block_rows(const Matrix *m) { return TILE_ROWS * MAX(MIN_BLOCK_TILES, BLOCK_BYTES / (TILE_ROWS * row_floats(m) * 4)); }
static int64_t block_rows(const Matrix *m, int64_t rows) { return CEIL_DIV(rows, CEIL_DIV(rows, most_block_rows(m))); }  // even sizes

// For a product of up to this many rows.
static size_t linear_scratch(const Matrix *m, int64_t rows) { return MIN(rows, most_block_rows(m)) * row_floats(m) * 4; }

// Copies a tile's rows to [depth / DEPTH_STEP, rows, DEPTH_STEP], normalising on the way. The product
// then reads them through one pointer, and rows a power of two apart cannot evict one another.
static void gather_tile(const Linear *job, int64_t first, int rows, float *to) {
    int64_t inputs = job->matrix->inputs, depth = padded_depth(job->matrix);
    for (int row = 0; row < rows; row++) {
        const float *x = job->x + (first + row) * inputs;
        float scale = job->norm ? inverse_rms(x, inputs, job->epsilon) : 1;
        for (int64_t k = 0; k < depth; k += LANES) {
            vec value = vload_some(x + k, inputs - k);
            if (job->norm) value = vload_some(job->norm + k, inputs - k) * (value * scale);
            vstore(to + (k / DEPTH_STEP * rows + row) * DEPTH_STEP + k % DEPTH_STEP, value);
        }
    }
}

// The same, to GroupInputs [groups, rows].
static void gather_groups(const Linear *job, int64_t first, int rows, GroupInputs *to) {
    const int64_t inputs = job->matrix->inputs, format = job->matrix->format, bits = bits_in(format);
    float factors[GROUP];
    for (int word = 0; word < bits; word++)
        for (int field = 0; field < 32 / bits; field++) factors[input_of_field(word, field, format)] = field_unit(field, format);
    for (int row = 0; row < rows; row++) {
        const float *x = job->x + (first + row) * inputs;
        float scale = job->norm ? inverse_rms(x, inputs, job->epsilon) : 1;
        for (int64_t group = 0; group < group_count(job->matrix); group++) {
            GroupInputs *own = to + group * rows + row;
            vec sum = {0};
            UNROLL for (int i = 0; i < GROUP; i += LANES) {
                int64_t k = group * GROUP + i;
                vec value = load_columns(x, inputs, job->matrix->order, k);
                if (job->norm) value = load_columns(job->norm, inputs, job->matrix->order, k) * (value * scale);
                vstore(own->values + i, value * vload(factors + i));
                sum -= value;
            }
            own->sum = sum_across(sum, 1)[0];
        }
    }
}

// How many panels these rows multiply side by side. A core reads memory faster from four places than from one.
INLINE int streams_for(int rows) { return rows > STREAMING_ROWS ? 1 : MAX(1, MOST_STREAMS / rows); }

// A task's panels are a whole share of the matrix apart, so that each stream goes on in the next task.
typedef struct {
    int streams;
    int64_t tasks;
} Streams;

INLINE Streams share_out(const Matrix *m, int streams, const Worker *worker) {
    if (panel_count(m) < streams * LEAST_TASKS * worker->count) streams = 1;
    return (Streams){streams, CEIL_DIV(panel_count(m), streams)};
}

// The last stream may end early, and then repeats its panel.
INLINE int64_t panel_of(const Matrix *m, Streams shared, int64_t task, int stream) { return MIN(task + stream * shared.tasks, panel_count(m) - 1); }

typedef struct {
    const Matrix *matrix;
    const float *x;
    const char *weights[MOST_STREAMS];
    int64_t depth;           // in inputs, or in groups if the weights have them
    const char *ahead;       // weights to prefetch,
    int64_t ahead_step;      // and how many bytes of them for each of those
    vec sums[TILE_ROWS][2];  // [streams * rows]
} Tile;

INLINE void multiply_fixed(Tile *tile, const int rows, const int streams, const int format) {
    vec sums[TILE_ROWS][2];
    UNROLL for (int i = 0; i < streams * rows; i++) sums[i][0] = sums[i][1] = splat(0);
    const float *x = tile->x;
    const char *ahead = tile->ahead, *weights[MOST_STREAMS];
    UNROLL for (int stream = 0; stream < streams; stream++) weights[stream] = tile->weights[stream];
    for (int64_t step = 0; step < tile->depth; step += DEPTH_STEP, x += (rows - 1) * DEPTH_STEP) {
        _Pragma("GCC unroll 2") for (int k = 0; k < DEPTH_STEP; k++, x++, ahead += tile->ahead_step)
            UNROLL for (int stream = 0; stream < streams; stream++) {
                vec first, second;
                load_weights(format, weights[stream], &first, &second);
                for (int line = 0; line < step_bytes(format); line += 64) {
                    if (rows <= STREAMING_ROWS) __builtin_prefetch(weights[stream] + NEAR_BYTES + line, 0, 3);
                    else __builtin_prefetch(ahead + line, 0, 2);
                }
                weights[stream] += step_bytes(format);
                UNROLL for (int row = 0, i = stream * rows; row < rows; row++, i++) {
                    vec input = splat(x[row * DEPTH_STEP]);
                    sums[i][0] = vfma(input, first, sums[i][0]);
                    sums[i][1] = vfma(input, second, sums[i][1]);
                }
            }
    }
    UNROLL for (int i = 0; i < streams * rows; i++) tile->sums[i][0] = sums[i][0], tile->sums[i][1] = sums[i][1];
}

INLINE void add_group(Tile *tile, int64_t group, const int rows, const int streams, const int format) {
    const int bits = bits_in(format);
    const GroupInputs *x = (const GroupInputs *)tile->x + group * rows;
    const char *ahead = tile->ahead + group * tile->ahead_step;
    const Word *words[MOST_STREAMS];
    UNROLL for (int stream = 0; stream < streams; stream++) words[stream] = levels_at(tile->matrix, tile->weights[stream], group, format);
    vec sums[TILE_ROWS][2];
    UNROLL for (int i = 0; i < streams * rows; i++) sums[i][0] = sums[i][1] = splat(0);
    _Pragma("GCC unroll 1") for (int word = 0; word < bits; word++) {
        UNROLL for (int line = 0; line < sizeof(Word); line += 64)
            UNROLL for (int stream = 0; stream < streams; stream++) {
                if (rows <= STREAMING_ROWS) __builtin_prefetch((const char *)words[stream][word] + NEAR_BYTES + line, 0, 3);
                else __builtin_prefetch(ahead + word * tile->ahead_step / bits + line, 0, 2);
            }
        UNROLL for (int field = 0; field < 32 / bits; field++)
            UNROLL for (int stream = 0; stream < streams; stream++) {
                __asm__ volatile("" : "+r"(words[stream]));  // each word is loaded anew, since holding it would spill a sum
                vec levels[2] = {field_of(words[stream][word][0], field, format), field_of(words[stream][word][1], field, format)};
                UNROLL for (int row = 0, i = stream * rows; row < rows; row++, i++) {
                    vec input = splat(x[row].values[input_of_field(word, field, format)]);
                    UNROLL for (int half = 0; half < 2; half++) sums[i][half] = computed_here(vfma(input, levels[half], sums[i][half]));
                }
            }
    }
    UNROLL for (int stream = 0; stream < streams; stream++)
        UNROLL for (int half = 0; half < 2; half++) {
            vec step, zero;
            load_group_range(tile->matrix, tile->weights[stream], group, half, format, &step, &zero);
            UNROLL for (int row = 0, i = stream * rows; row < rows; row++, i++) {
                vec in_steps = format == STORED_FP8 ? sums[i][half] : vfma(zero, splat(x[row].sum), sums[i][half]);
                tile->sums[i][half] = vfma(in_steps, step, tile->sums[i][half]);
            }
        }
}

INLINE void multiply_groups(Tile *tile, const int rows, const int streams, const int format) {
    UNROLL for (int i = 0; i < streams * rows; i++) tile->sums[i][0] = tile->sums[i][1] = splat(0);
    for (int64_t group = 0; group < tile->depth; group++) add_group(tile, group, rows, streams, format);
}

INLINE void multiply_any(Tile *tile, const int rows, const int streams, int format) {
    if (has_groups(format)) WITH_FORMAT(format, multiply_groups, tile, rows, streams)
    else if (format == BF16) multiply_fixed(tile, rows, streams, BF16);
    else if (format == F16) multiply_fixed(tile, rows, streams, F16);
    else multiply_fixed(tile, rows, streams, F32);
}

// One instance of the loop for each row count and format, so that the sums live in registers.
static __attribute__((noinline)) void multiply(Tile *tile, int rows, int streams, int format) {
#define ROWS(n)                                                                                  \
    case n:                                                                                      \
        if (n > TILE_ROWS) __builtin_unreachable();                                              \
        else if (streams_for(n) > 1 && streams > 1) multiply_any(tile, MIN(n, TILE_ROWS), streams_for(n), format); \
        else multiply_any(tile, MIN(n, TILE_ROWS), 1, format);                                   \
        break;
    switch (rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
    }
#undef ROWS
}

static void finish_tile(const Linear *job, vec totals[][2], int64_t first, int rows, int64_t panel) {
    const Matrix *m = job->matrix;
    int64_t column = panel * (m->gated ? LANES : PANEL);
    for (int row = 0; row < rows; row++) {
        float *out = job->out + (first + row) * m->outputs + column;
        vec sums[2] = {totals[row][0], totals[row][1]};
        if (m->bias) for (int half = 0; half < 2; half++) sums[half] += vload(m->bias + panel * PANEL + half * LANES);
        if (m->gated) {
            vstore_some(out, silu(sums[0]) * sums[1], m->outputs - column);
            continue;
        }
        for (int half = 0; half < 2; half++, out += LANES) {
            int64_t left = m->outputs - column - half * LANES;
            if (job->finish == ADD) sums[half] += vload_some(out, left);
            if (job->finish == GELU_TANH) sums[half] = gelu_tanh(sums[half]);
            vstore_some(out, sums[half], left);
        }
    }
}

static void linear(Worker *worker, const void *arguments) {
    const Linear *job = arguments;
    const Matrix *m = job->matrix;
    const bool grouped = has_groups(m->format);
    const Streams shared = share_out(m, streams_for(MIN(job->rows, TILE_ROWS)), worker);
    int64_t depth = grouped ? group_count(m) : padded_depth(m), block = block_rows(m, job->rows), gathered = -1;
    for (int64_t task; claim(worker, CEIL_DIV(job->rows, block) * shared.tasks, &task);) {
        int64_t start = task / shared.tasks * block, panel = task % shared.tasks;
        int rows = MIN(block, job->rows - start), tiles = CEIL_DIV(rows, TILE_ROWS);
        Tile tile;
        tile.matrix = m, tile.depth = depth, tile.ahead_step = CEIL_DIV(panel_bytes(m) / depth, tiles);
        for (int stream = 0; stream < shared.streams; stream++) tile.weights[stream] = m->panels + panel_of(m, shared, panel, stream) * panel_bytes(m);
        for (int i = 0; i < tiles; i++) {
            int first = rows * i / tiles, count = rows * (i + 1) / tiles - first;
            float *x = (float *)worker->scratch + first * row_floats(m);
            if (gathered != start && grouped) gather_groups(job, start + first, count, (GroupInputs *)x);
            else if (gathered != start) gather_tile(job, start + first, count, x);
            // A lone tile streams. Several reread the panel from cache, and each fetches its part of
            // the next one, so that memory stays busy for as long as the arithmetic does.
            tile.ahead = tile.weights[0] + (tiles == 1 ? FAR_BYTES : panel_bytes(m) * (tiles + i) / tiles);
            tile.x = x;
            multiply(&tile, count, shared.streams, m->format);
            for (int64_t own = panel, stream = 0; own < panel_count(m); own += shared.tasks, stream++)
                finish_tile(job, tile.sums + stream * count, start + first, count, own);
        }
        gathered = start;
    }
}
