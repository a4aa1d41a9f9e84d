// out = finish(x @ weights.T + bias), with both in 8 bits.
//
// A task is some tiles of rows by one block of outputs. So an MLP's first product can activate,
// rotate and quantise its results while they are in cache, and never writes them as floats.
#pragma once
#include "../linear.h"
#include "quantize.h"

enum {
    TASK_TILES = 48 / INT8_ROWS,
    L1_BLOCKS = 128 / LANES / 2,  // this much of a panel stays in L1 while a task's tiles pass over it
};

typedef struct {
    const Matrix *matrix;       // the shape and the bias, and the weights too if `blocks` is NULL
    const WeightBlock *blocks;  // [panels, blocks]; NULL to quantise them as they are needed, which takes no memory
} Int8Matrix;

typedef struct {
    Int8Matrix weights;
    const InputBlock *x;  // [tiles, blocks]
    int64_t rows;
    float *out;           // [rows, outputs]
    bool add;             // to what `out` holds
    InputBlock *hidden;   // in place of `out`: the next product's inputs, after SwiGLU if gated and else after GELU
} Product;

INLINE int panels_per_task(const Matrix *m) { return BLOCK / (m->gated ? LANES : PANEL); }
static size_t product_scratch(Int8Matrix w) { return w.blocks ? 0 : panels_per_task(w.matrix) * block_count(w.matrix->inputs) * sizeof(WeightBlock); }

// Adds the product of `count` blocks to `totals`.
static __attribute__((noinline)) void multiply_blocks(const InputBlock *x, const WeightBlock *w, int count, vec totals[INT8_ROWS][2]) {
    for (; count--; x++, w++) {
        ivec sums[INT8_ROWS][2];
#ifdef NARROW_SUMS
        ivec wide[INT8_ROWS][2];
#endif
        UNROLL for (int run = 0; run < RUNS; run++) {
            UNROLL for (int row = 0; row < INT8_ROWS; row++) sums[row][0] = w->starts[run][0], sums[row][1] = w->starts[run][1];
            _Pragma("GCC unroll 8") for (int i = 0; i < STEPS / RUNS; i++) {
                const ivec *words = w->words[run * (STEPS / RUNS) + i];
                ivec low = words[0], high = words[1];
                UNROLL for (int row = 0; row < INT8_ROWS; row++) {
                    ivec inputs = broadcast_word(x->words[row] + run + RUNS * i);
                    sums[row][0] = dot_bytes(sums[row][0], inputs, low);
                    sums[row][1] = dot_bytes(sums[row][1], inputs, high);
                }
            }
#ifdef NARROW_SUMS
            UNROLL for (int row = 0; row < INT8_ROWS; row++)
                UNROLL for (int half = 0; half < 2; half++) {
                    sums[row][half] = widen(sums[row][half]) + (run ? wide[row][half] : (ivec){0});
                    wide[row][half] = sums[row][half];
                }
#endif
        }
        UNROLL for (int row = 0; row < INT8_ROWS; row++)
            UNROLL for (int half = 0; half < 2; half++)
                totals[row][half] = vfma(to_float(sums[row][half]), w->scales[half] * x->scales[row], totals[row][half]);
    }
}

INLINE vec times_sigmoid(vec x, vec exponent) { return x / (1.0f + rough_exp2(vmin(exponent, splat(80.0f)))); }
INLINE vec rough_silu(vec x) { return times_sigmoid(x, x * -1.442695f); }
INLINE vec rough_gelu_tanh(vec x) { return times_sigmoid(x, x * vfma(x * x, splat(-0.10294324f), splat(-2.3022082f))); }

typedef vec Totals[BLOCK / LANES][INT8_ROWS][2];  // of one tile, by panel

static void finish_outputs(const Product *job, Totals totals, int64_t tile, int64_t column) {
    const Matrix *m = job->weights.matrix;
    for (int row = 0; row < INT8_ROWS; row++) {
        vec block[BLOCK_VECTORS];
        if (m->gated) for (int i = 0; i < BLOCK_VECTORS; i++) block[i] = rough_silu(totals[i][row][0]) * totals[i][row][1];
        if (job->hidden) {
            if (!m->gated) for (int i = 0; i < BLOCK_VECTORS; i++) block[i] = rough_gelu_tanh(totals[i / 2][row][i % 2]);
            quantize_inputs(block, job->hidden + tile * block_count(m->outputs) + column, row);
        } else if (tile * INT8_ROWS + row < job->rows) {
            float *out = job->out + (tile * INT8_ROWS + row) * m->outputs + column * BLOCK;
            for (int64_t i = 0, left = m->outputs - column * BLOCK; i < BLOCK_VECTORS && left > 0; i++, left -= LANES, out += LANES) {
                vec sum = m->gated ? block[i] : totals[i / 2][row][i % 2];
                vstore_some(out, job->add ? sum + vload_some(out, left) : sum, left);
            }
        }
    }
}

static void product(Worker *worker, const Product *job) {
    const Matrix *m = job->weights.matrix;
    int64_t blocks = block_count(m->inputs), tiles = CEIL_DIV(job->rows, INT8_ROWS), parts = CEIL_DIV(tiles, TASK_TILES);
    for (int64_t task, quantized = -1; claim(worker, block_count(m->outputs) * parts, &task);) {
        int64_t column = task / parts, first_panel = column * panels_per_task(m);
        int64_t first_tile = tiles * (task % parts) / parts, tile_count = tiles * (task % parts + 1) / parts - first_tile;
        int panels = MIN(panels_per_task(m), panel_count(m) - first_panel);
        const WeightBlock *weights = job->weights.blocks ? job->weights.blocks + first_panel * blocks : worker->scratch;
        if (!job->weights.blocks && quantized != column)
            for (int panel = 0; panel < panels; panel++)
                quantize_panel(m, first_panel + panel, (WeightBlock *)worker->scratch + panel * blocks);
        quantized = column;

        Totals totals[TASK_TILES];
        for (int panel = 0; panel < panels_per_task(m); panel++)
            for (int half = 0; half < 2; half++) {
                vec bias = m->bias && panel < panels ? vload(m->bias + (first_panel + panel) * PANEL + half * LANES) : splat(0);
                for (int tile = 0; tile < tile_count; tile++)
                    for (int row = 0; row < INT8_ROWS; row++) totals[tile][panel][row][half] = bias;
            }
        for (int64_t block = 0; block < blocks; block += L1_BLOCKS)
            for (int panel = 0; panel < panels; panel++)
                for (int tile = 0; tile < tile_count; tile++)
                    multiply_blocks(job->x + (first_tile + tile) * blocks + block, weights + panel * blocks + block,
                                    MIN(L1_BLOCKS, blocks - block), totals[tile][panel]);
        for (int tile = 0; tile < tile_count; tile++) finish_outputs(job, totals[tile], first_tile + tile, column);
    }
}

static size_t int8_scratch(const Matrix *m, int64_t rows) { return input_bytes(rows, m->inputs); }
static size_t rounding_scratch(const Matrix *m, int64_t rows) { return product_scratch((Int8Matrix){m}) + int8_scratch(m, rows); }

// The rounded inputs lie at the end of the first worker's scratch.
static void round_and_multiply(Worker *worker, const Linear *job, Int8Matrix weights) {
    InputBlock *inputs = (InputBlock *)(worker->team->scratch + product_scratch(weights));
    quantize_rows(worker, job->x, job->rows, job->matrix, (Norm){job->norm, NULL, job->epsilon}, inputs);
    barrier(worker);
    product(worker, &(Product){weights, inputs, job->rows, job->out, job->finish == ADD});
}

// As `linear`, for a matrix whose panels are WeightBlocks.
static void int8_linear(Worker *worker, const void *arguments) {
    const Linear *job = arguments;
    round_and_multiply(worker, job, (Int8Matrix){job->matrix, (const WeightBlock *)job->matrix->panels});
}

// As `linear`, for an exact matrix, which it rounds as it goes.
static void rounding_linear(Worker *worker, const void *arguments) {
    const Linear *job = arguments;
    round_and_multiply(worker, job, (Int8Matrix){job->matrix});
}
