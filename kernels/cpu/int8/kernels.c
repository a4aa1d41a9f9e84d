// What int8/library.py calls. This file is built once for each kind of integer dot product. Its
// matrices are those that ../kernels.c packs at the same vector width.
#include "int4.h"
#include "layer.h"

int64_t pvlm_quantized_bytes(const Matrix *m) { return panel_count(m) * block_count(m->inputs) * sizeof(WeightBlock); }

static void quantize_matrix(Worker *worker, const void *arguments) {
    const Int8Matrix *job = arguments;
    for (int64_t panel; claim(worker, panel_count(job->matrix), &panel);)
        quantize_panel(job->matrix, panel, (WeightBlock *)job->blocks + panel * block_count(job->matrix->inputs));
}

bool pvlm_quantize(const Int8Matrix *matrix, int threads) { return run(quantize_matrix, matrix, threads, 0); }

typedef struct {
    Product product;
    const float *x;
} LinearJob;

static void linear_phases(Worker *worker, const void *arguments) {
    const LinearJob *job = arguments;
    const Product *p = &job->product;
    quantize_rows(worker, job->x, p->rows, p->weights.matrix->inputs, (Norm){0}, (InputBlock *)p->x);
    barrier(worker);
    product(worker, p);
}

// One ungated product alone.
bool pvlm_linear(const Int8Matrix *matrix, const float *x, float *out, int64_t rows, int threads) {
    InputBlock *inputs = allocate(input_bytes(rows, matrix->matrix->inputs));
    bool done = inputs && run(linear_phases, &(LinearJob){{*matrix, inputs, rows, out}, x}, threads, product_scratch(*matrix));
    free(inputs);
    return done;
}

bool pvlm_encoder_layer(const Int8Layer *layer, const Patches *patches, int threads) {
    return encoder_layer(layer, patches, threads);
}

bool pvlm_prefill_layer(const Layer *layer, const Rows *rows, int threads) {
    return prefill_layer(layer, rows, threads);
}

int64_t pvlm_int4_bytes(const Matrix *m) { return panel_count(m) * group_count(m) * sizeof(WeightGroup); }

// `to` has the shape of `from`, and panels of pvlm_int4_bytes.
bool pvlm_round_to_int4(const Matrix *from, const Matrix *to, int threads) {
    return run(round_to_int4, &(Int4Rounding){from, to}, threads, 0);
}

bool pvlm_int4_linear(const Matrix *matrix, const float *x, float *out, int64_t rows, int threads) {
    return run(int4_linear, &(Linear){matrix, x, out, rows, STORE, NULL, 0}, threads, int4_scratch(matrix, rows));
}

bool pvlm_int4_layer(const Layer *layer, const Rows *rows, int threads) {
    return decoder_layer(layer, rows, (Products){int4_linear, int4_scratch}, threads);
}
