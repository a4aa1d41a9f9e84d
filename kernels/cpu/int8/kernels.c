// What int8/library.py calls. This file is built once for each kind of integer dot product. Its
// matrices are those that ../kernels.c packs at the same vector width.
#include "int4.h"
#include "layer.h"

bool pvlm_encoder_layer(const Int8Layer *layer, const Patches *patches, int threads) {
    return encoder_layer(layer, patches, threads);
}

bool pvlm_prefill_layer(const Layer *layer, const Rows *rows, int threads) {
    return prefill_layer(layer, rows, threads);
}

bool pvlm_int4_linear(const Matrix *matrix, const float *x, float *out, int64_t rows, int threads) {
    return run(int4_linear, &(Linear){matrix, x, out, rows, STORE, NULL, 0}, threads, int4_scratch(matrix, rows));
}

// Any of its matrices that has more than 4 bits runs in float32.
bool pvlm_int4_layer(const Layer *layer, const Rows *rows, int threads) {
    return decoder_layer(layer, rows, (Products){linear_by_format, scratch_by_format}, threads);
}

// For a benchmark: the product's own instructions, with nothing to load or to scale.
static void multiply_in_registers(Worker *worker, const void *arguments) {
    ivec sums[2 * INT8_ROWS] = {0}, inputs = broadcast_word(arguments), weights = inputs + 1;
    for (int64_t round = *(const int64_t *)arguments; round--;)
        UNROLL for (int row = 0; row < INT8_ROWS; row++)
            UNROLL for (int half = 0; half < 2; half++) {
                ivec *sum = sums + 2 * row + half;
                inputs = (ivec)computed_here((vec)inputs);  // so that no product is reused
                *sum = dot_bytes(*sum, inputs, weights);
            }
    for (int i = 0; i < 2 * INT8_ROWS; i++) vstore((vec *)worker->scratch + i, (vec)sums[i]);
}

// Returns the number of multiply-adds.
int64_t pvlm_multiply_in_registers(int64_t rounds, int threads) {
    run(multiply_in_registers, &rounds, threads, 2 * INT8_ROWS * sizeof(vec));
    return threads * rounds * 2 * INT8_ROWS * sizeof(vec);
}

// In 8 bits, the weights are rotated, and have a format of their own. `to` has the shape of `from`.
int64_t pvlm_int8_bytes(const Matrix *m) { return panel_count(m) * block_count(m->inputs) * sizeof(WeightBlock); }

bool pvlm_round_to_int8(const Matrix *from, const Matrix *to, int threads) {
    return run(round_to_int8, &(Rounding){from, to}, threads, 0);
}

bool pvlm_int8_linear(const Matrix *matrix, const float *x, float *out, int64_t rows, int threads) {
    return run(int8_linear, &(Linear){matrix, x, out, rows, STORE, NULL, 0}, threads, int8_scratch(matrix, rows));
}

bool pvlm_int8_layer(const Layer *layer, const Rows *rows, int threads) {
    return decoder_layer(layer, rows, (Products){int8_linear, int8_scratch}, threads);
}
