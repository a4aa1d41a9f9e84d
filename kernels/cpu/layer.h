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

// One request's rows in a pass, as `Span` in plan.py.
typedef struct {
    int64_t rows, start, shared, context, tail;
    const int64_t *slots;
    const uint8_t *mask;
} Span;

// One request's buffers for this layer, [2, key_heads, capacity, head_size] each: keys, then values.
typedef struct {
    float *own;
    int64_t capacity;
    float *prefix;
    int64_t prefix_capacity;
} Cache;

typedef struct {
    float *hidden;           // [rows, width], updated in place
    const float *cos, *sin;  // [rows, head_size]
    int64_t rows, requests;
    const Span *spans;       // these two have an entry for each request
    const Cache *caches;
} Rows;

// A kind of product: its kernel, which takes a Linear, and the scratch memory that each worker needs for it.
typedef struct {
    Kernel *multiply;
    size_t (*scratch)(const Matrix *m, int64_t rows);
} Products;
static const Products FLOAT_PRODUCTS = {linear, linear_scratch};

typedef struct {
    const Layer *layer;
    const Rows *rows;
    Kernel *multiply;
    float *qkv, *mixed, *inner;
    Partial *split;
    Attention *own, *joint;  // each request's, and before those, one for each run of requests on the same prefix
    int64_t joint_count;
} LayerJob;

// The attention of one request, whose rows begin at `first`.
static Attention attention_of(const LayerJob *job, int64_t request, int64_t first) {
    const Layer *layer = job->layer;
    Span span = job->rows->spans[request];
    Cache cache = job->rows->caches[request];
    int64_t size = layer->head_size, qkv_width = layer->qkv->outputs, mixed_width = layer->output->inputs;
    int64_t stride = cache.capacity * size, prefix_stride = cache.prefix_capacity * size;
    return (Attention){
        .queries = {job->qkv + first * qkv_width, size, qkv_width},
        .out = {job->mixed + first * mixed_width, size, mixed_width},
        .keys = {cache.own, stride, size},
        .values = {cache.own + layer->key_heads * stride, stride, size},
        .prefix_keys = {cache.prefix, prefix_stride, size},
        .prefix_values = {cache.prefix + layer->key_heads * prefix_stride, prefix_stride, size},
        .rows = span.rows, .heads = layer->heads, .key_heads = layer->key_heads, .head_size = size,
        .context = span.context, .tail = span.tail, .mask = span.mask, .slots = span.slots, .shared = span.shared,
        .scale = layer->scale,
    };
}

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
    const Span *spans = job->rows->spans;
    int64_t size = layer->head_size, group = layer->heads / layer->key_heads;
    for (int64_t task; claim(worker, job->rows->rows * layer->key_heads, &task);) {
        int64_t row = task / layer->key_heads, head = task % layer->key_heads, request = 0, first = 0;
        while (row >= first + spans[request].rows) first += spans[request++].rows;
        Attention a = attention_of(job, request, first);
        const float *cos = job->rows->cos + row * size, *sin = job->rows->sin + row * size;
        for (int64_t i = 0; i < group; i++) {
            float *query = row_of(a.queries, head * group + i, row - first);
            rotate(layer, query, layer->query_norm, cos, sin, query);
        }
        float *key = row_of(a.queries, a.heads + head, row - first), *value = key + a.key_heads * size;
        int64_t place = spans[request].start - a.shared + row - first;
        rotate(layer, key, layer->key_norm, cos, sin, row_of(a.keys, head, place));
        __builtin_memcpy(row_of(a.values, head, place), value, size * 4);
    }
}

// How many chunks of keys lie wholly in the prefix, and are seen by all of a request's rows.
static int64_t shared_chunks(const Attention *a) { return a->slots ? 0 : MIN(a->shared, a->context) / KEY_CHUNK; }

// A lone row fills few lanes. So neighbours on one prefix attend to it together, and read it only once.
static void plan_attention(LayerJob *job, float *carried) {
    int64_t count = job->rows->requests, heads = job->layer->heads, size = MIXED + job->layer->head_size;
    for (int64_t request = 0, first = 0; request < count; first += job->rows->spans[request++].rows) {
        job->own[request] = attention_of(job, request, first);
        job->own[request].carried = (Heads){carried + first * heads * size, size, heads * size};
    }
    for (Attention *lead = job->own, *end; lead < job->own + count; lead = end) {
        int64_t chunks = shared_chunks(lead), rows = lead->rows;
        for (end = lead + 1; end < job->own + count; rows += end++->rows)
            if (end->prefix_keys.data != lead->prefix_keys.data || shared_chunks(end) != chunks) break;
        if (!chunks || end == lead + 1) continue;
        Attention *joint = job->joint + job->joint_count++;
        *joint = *lead;
        joint->rows = rows, joint->context = chunks * KEY_CHUNK, joint->tail = 0, joint->unfinished = true;
        for (Attention *a = lead; a < end; a++) a->chunks_done = chunks;
    }
}

static void attend_by_request(Worker *worker, const LayerJob *job) {
    int64_t count = job->rows->requests;
    if (count == 1 || count * job->layer->key_heads < 2 * worker->count) {  // too few blocks: the keys are split
        for (int64_t request = 0; request < count; request++) {
            Attention whole = job->own[request];
            whole.chunks_done = 0;
            attention(worker, &whole, job->split);
            barrier(worker);
        }
        return;
    }
    attend_blocks(worker, job->joint, job->joint_count);
    barrier(worker);
    attend_blocks(worker, job->own, count);
    barrier(worker);
}

// A layer up to where its rows' keys and values are in the cache.
static void cache_phases(Worker *worker, const void *arguments) {
    const LayerJob *job = arguments;
    const Layer *layer = job->layer;
    job->multiply(worker, &(Linear){layer->qkv, job->rows->hidden, job->qkv, job->rows->rows, STORE, layer->attention_norm, layer->epsilon});
    barrier(worker);
    rope_and_cache(worker, job);
}

static void layer_phases(Worker *worker, const void *arguments) {
    const LayerJob *job = arguments;
    const Layer *layer = job->layer;
    float *hidden = job->rows->hidden;
    int64_t rows = job->rows->rows;

    cache_phases(worker, job);
    barrier(worker);
    attend_by_request(worker, job);
    job->multiply(worker, &(Linear){layer->output, job->mixed, hidden, rows, ADD, NULL, 0});
    barrier(worker);
    job->multiply(worker, &(Linear){layer->gate_up, hidden, job->inner, rows, STORE, layer->mlp_norm, layer->epsilon});
    barrier(worker);
    job->multiply(worker, &(Linear){layer->down, job->inner, hidden, rows, ADD, NULL, 0});
}

// `job` comes with its layer and rows, and gets its buffers here.
static bool run_layer(Kernel *phases, LayerJob *job, Products products, int threads) {
    const Layer *layer = job->layer;
    const Rows *rows = job->rows;
    int64_t count = rows->rows, qkv_width = layer->qkv->outputs, mixed_width = layer->output->inputs;
    job->multiply = products.multiply;
    size_t split = 0;
    for (int64_t request = 0; request < rows->requests; request++) {
        Attention a = attention_of(job, request, 0);
        split = MAX(split, split_bytes(&a));
    }
    size_t plans = 2 * rows->requests * sizeof(Attention), carried = layer->heads * (MIXED + layer->head_size);
    plans += -plans % 128;
    char *shared = allocate(split + plans + count * (qkv_width + mixed_width + layer->down->inputs + carried) * 4);
    if (!shared) return false;
    job->split = (Partial *)shared;
    job->own = (Attention *)(shared + split), job->joint = job->own + rows->requests;
    job->qkv = (float *)(shared + split + plans);
    job->mixed = job->qkv + count * qkv_width;
    job->inner = job->mixed + count * mixed_width;
    plan_attention(job, job->inner + count * layer->down->inputs);

    size_t scratch = MAX(products.scratch(layer->qkv, count), products.scratch(layer->output, count));
    bool done = run(phases, job, threads, MAX(scratch, products.scratch(layer->down, count)));
    free(shared);
    return done;
}

static bool decoder_layer(const Layer *layer, const Rows *rows, Products products, int threads) {
    return run_layer(layer_phases, &(LayerJob){layer, rows}, products, threads);
}
