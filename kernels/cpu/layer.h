// A whole decoder layer in one call: four products with the norms, SwiGLU and residual adds folded
// into them, and between the first two, RoPE with the cache write and attention.
#pragma once
#include "attention.h"
#include "linear.h"

typedef struct {
    const Matrix *qkv, *output, *gate_up, *down;
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;  // per head, or NULL
    int64_t heads, key_heads, head_size;
    float epsilon, scale;
} Layer;

typedef struct {
    float *hidden;           // [rows, width], updated in place
    const float *cos, *sin;  // [rows, head_size]
    int64_t rows;
    int64_t start;          // the cache slot of the first row
    int64_t context, tail;  // these and the rest are as in Attention
    const uint8_t *mask;
    const int64_t *slots;
} Rows;

typedef struct {
    const Layer *layer;
    const Rows *rows;
    Attention attention;
    float *qkv, *mixed, *inner;
    Partial *split;
} LayerJob;

static void rotate(const Layer *layer, float *head, const float *norm, const float *cos, const float *sin, float *to) {
    int64_t size = layer->head_size, half = size / 2;
    if (norm) {
        float scale = inverse_rms(head, size, layer->epsilon);
        for (int64_t d = 0; d < size; d++) head[d] = norm[d] * (head[d] * scale);
    }
    for (int64_t d = 0; d < half; d += LANES) {
        int64_t left = half - d;
        vec low = vload_some(head + d, left), high = vload_some(head + half + d, left);
        vec c = vload_some(cos + d, left), s = vload_some(sin + d, left);  // both halves turn by one angle
        vstore_some(to + d, low * c - high * s, left);
        vstore_some(to + half + d, high * c + low * s, left);
    }
}

static void rope_and_cache(Worker *worker, const LayerJob *job) {
    const Layer *layer = job->layer;
    const Attention *a = &job->attention;
    int64_t size = layer->head_size, group = group_of(a);
    for (int64_t task; claim(worker, a->rows * a->key_heads, &task);) {
        int64_t row = task / a->key_heads, head = task % a->key_heads, slot = job->rows->start + row;
        const float *cos = job->rows->cos + row * size, *sin = job->rows->sin + row * size;
        for (int64_t i = 0; i < group; i++) {
            float *query = row_of(a->queries, head * group + i, row);
            rotate(layer, query, layer->query_norm, cos, sin, query);
        }
        float *key = row_of(a->queries, a->heads + head, row), *value = key + a->key_heads * size;
        rotate(layer, key, layer->key_norm, cos, sin, row_of(a->keys, head, slot));
        __builtin_memcpy(row_of(a->values, head, slot), value, size * 4);
    }
}

static void layer_phases(Worker *worker, const void *arguments) {
    const LayerJob *job = arguments;
    const Layer *layer = job->layer;
    float *hidden = job->rows->hidden;
    int64_t rows = job->rows->rows;

    linear(worker, &(Linear){layer->qkv, hidden, job->qkv, rows, STORE, layer->attention_norm, layer->epsilon});
    barrier(worker);
    rope_and_cache(worker, job);
    barrier(worker);
    attention(worker, &job->attention, job->split);
    barrier(worker);
    linear(worker, &(Linear){layer->output, job->mixed, hidden, rows, ADD, NULL, 0});
    barrier(worker);
    linear(worker, &(Linear){layer->gate_up, hidden, job->inner, rows, STORE, layer->mlp_norm, layer->epsilon});
    barrier(worker);
    linear(worker, &(Linear){layer->down, job->inner, hidden, rows, ADD, NULL, 0});
}

// `cache` is [2, key_heads, capacity, head_size]: keys, then values.
static bool decoder_layer(const Layer *layer, const Rows *rows, float *cache, int64_t capacity, int threads) {
    int64_t count = rows->rows, size = layer->head_size;
    int64_t qkv_width = layer->qkv->outputs, mixed_width = layer->output->inputs;
    LayerJob job = {.layer = layer, .rows = rows};
    job.attention = (Attention){
        .keys = {cache, capacity * size, size},
        .values = {cache + layer->key_heads * capacity * size, capacity * size, size},
        .rows = count, .heads = layer->heads, .key_heads = layer->key_heads, .head_size = size,
        .context = rows->context, .tail = rows->tail, .mask = rows->mask, .slots = rows->slots, .scale = layer->scale,
    };
    size_t split = split_bytes(&job.attention);
    char *shared = allocate(split + count * (qkv_width + mixed_width + layer->down->inputs) * 4);
    if (!shared) return false;
    job.split = (Partial *)shared;
    job.qkv = (float *)(shared + split);
    job.mixed = job.qkv + count * qkv_width;
    job.inner = job.mixed + count * mixed_width;
    job.attention.queries = (Heads){job.qkv, size, qkv_width};
    job.attention.out = (Heads){job.mixed, size, mixed_width};

    size_t scratch = MAX(linear_scratch(layer->qkv, count), linear_scratch(layer->output, count));
    bool done = run(layer_phases, &job, threads, MAX(scratch, linear_scratch(layer->down, count)));
    free(shared);
    return done;
}
