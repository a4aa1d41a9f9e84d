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

int64_t pvlm_int4_bytes(const Matrix *m) { return panel_count(m) * group_count(m) * sizeof(WeightGroup); }

// `to` has the shape of `from`, and panels of pvlm_int4_bytes.
bool pvlm_round_to_int4(const Matrix *from, const Matrix *to, int threads) {
    return run(round_to_int4, &(Rounding){from, to}, threads, 0);
}

bool pvlm_int4_linear(const Matrix *matrix, const float *x, float *out, int64_t rows, int threads) {
    return run(int4_linear, &(Linear){matrix, x, out, rows, STORE, NULL, 0}, threads, int4_scratch(matrix, rows));
}

bool pvlm_int4_layer(const Layer *layer, const Rows *rows, int threads) {
    return decoder_layer(layer, rows, (Products){int4_linear, int4_scratch}, threads);
}

// The same four, in 8 bits.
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
