// A whole layer in one call, of a vision tower or of the language model's prefill.
#pragma once
#include "../layer.h"
#include "attention.h"
#include "product.h"

typedef struct {
    Int8Matrix qkv, output, up, down;  // `up` is gated, or is followed by the tanh GELU
    Norm attention_norm, mlp_norm;
    int64_t heads, head_size;
    float scale;
} Int8Layer;

typedef struct {
    float *hidden;           // [rows, width], updated in place
    const float *cos, *sin;  // [rows, head_size], or NULL
    int64_t rows;
    const int32_t *bounds;   // of the windows, or NULL
    int64_t windows;
    const int64_t *slots;    // with no windows: the rows that are attended to, or NULL for all
    int64_t keys;
} Patches;

typedef struct {
    const Int8Layer *layer;
    const Patches *patches;
    WindowedAttention attention;
    float *qkv, *mixed;
    InputBlock *x, *inner;
} Int8Job;

static void rotate_patches(Worker *worker, const Int8Job *job) {
    const Patches *p = job->patches;
    int64_t size = job->layer->head_size, heads = job->layer->heads;
    for (int64_t row; claim(worker, p->rows, &row);)
        for (int64_t head = 0; head < 2 * heads; head++)  // the queries, and the keys after them
            rotate(job->qkv + (row * 3 * heads + head) * size, (Angles){p->cos + row * size, p->sin + row * size, size});
}

static void int8_phases(Worker *worker, const void *arguments) {
    const Int8Job *job = arguments;
    const Int8Layer *layer = job->layer;
    float *hidden = job->patches->hidden;
    int64_t rows = job->patches->rows;

    quantize_rows(worker, hidden, rows, layer->qkv.matrix, layer->attention_norm, job->x);
    barrier(worker);
    product(worker, &(Product){layer->qkv, job->x, rows, .out = job->qkv});
    barrier(worker);
    if (job->patches->cos) rotate_patches(worker, job);
    barrier(worker);
    integer_attention(worker, &job->attention);
    barrier(worker);
    quantize_rows(worker, job->mixed, rows, layer->output.matrix, (Norm){0}, job->x);
    barrier(worker);
    product(worker, &(Product){layer->output, job->x, rows, .out = hidden, .add = true});
    barrier(worker);
    quantize_rows(worker, hidden, rows, layer->up.matrix, layer->mlp_norm, job->x);
    barrier(worker);
    product(worker, &(Product){layer->up, job->x, rows, .hidden = job->inner});
    barrier(worker);
    product(worker, &(Product){layer->down, job->inner, rows, .out = hidden, .add = true});
}

static bool encoder_layer(const Int8Layer *layer, const Patches *patches, int threads) {
    Attention attention = {.key_heads = layer->heads, .context = patches->keys, .slots = patches->slots};
    Int8Job *job = &(Int8Job){layer, patches, {attention, patches->bounds, patches->windows}};
    int64_t rows = job->patches->rows, size = layer->head_size;
    int64_t qkv_width = layer->qkv.matrix->outputs, mixed_width = layer->output.matrix->inputs;
    size_t x_bytes = input_bytes(rows, MAX(mixed_width, layer->qkv.matrix->inputs));
    size_t float_bytes = rows * (qkv_width + mixed_width) * 4;
    char *shared = allocate(x_bytes + MAX(float_bytes, input_bytes(rows, layer->down.matrix->inputs)));
    if (!shared) return false;
    job->x = (InputBlock *)shared;
    job->qkv = (float *)(shared + x_bytes), job->mixed = job->qkv + rows * qkv_width;
    job->inner = (InputBlock *)job->qkv;  // attention is over by then

    Attention *a = &job->attention.attention;
    a->rows = rows, a->heads = layer->heads, a->head_size = size, a->scale = layer->scale;
    a->queries = (Heads){job->qkv, size, qkv_width}, a->out = (Heads){job->mixed, size, mixed_width};
    a->keys = (Heads){job->qkv + mixed_width, size, qkv_width};
    a->values = (Heads){job->qkv + 2 * mixed_width, size, qkv_width};

    size_t scratch = attention_scratch(&job->attention);
    Int8Matrix matrices[] = {layer->qkv, layer->output, layer->up, layer->down};
    for (int i = 0; i < 4; i++) scratch = MAX(scratch, product_scratch(matrices[i]));
    bool done = run(int8_phases, job, threads, scratch);
    free(shared);
    return done;
}

static void attend_in_integers(Worker *worker, const LayerJob *job) {
    integer_attention(worker, &(WindowedAttention){job->own[0]});
    barrier(worker);
}

// As decoder_layer, for one request with no prefix, whose rows see all before them.
static bool prefill_layer(const Layer *layer, const Rows *rows, int threads) {
    LayerJob job = {layer, rows, attend_in_integers};
    if (!layer->delta) job.attend_scratch = attention_scratch(&(WindowedAttention){attention_of(&job, 0, 0)});
    return run_layer(layer_phases, &job, (Products){rounding_linear, rounding_scratch}, threads);
}
