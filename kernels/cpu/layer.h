// A whole decoder layer in one call: four products with the norms, SwiGLU and residual adds folded
// into them. Between the first two comes attention, with RoPE and the cache write, or Gated DeltaNet.
// Experts may stand in for the last two.
#pragma once
#include "attention.h"
#include "delta.h"
#include "experts.h"

typedef struct {
    const Matrix *qkv, *output, *gate_up, *down;  // with experts, the last two are arrays
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;  // per head, or NULL
    int64_t heads, key_heads, head_size;
    float epsilon, scale;
    int64_t gated;       // as in Attention
    const Delta *delta;  // in place of attention, or NULL
    Routing routing;     // its router is NULL if there are no experts
} Layer;

// One request's rows in a pass, as `RowSpan` in plan.py.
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
    const float *cos, *sin;  // [rows, turned]: RoPE turns that much of each head
    int64_t turned, rows, requests;
    const Span *spans;       // these three have an entry for each request
    const Cache *caches;
    const Scan *scans;       // from here on, for a recurrent layer
    float *projected, *scalars;  // as in DeltaJob; the caller keeps them, to replay the accepted rows
    const float *normed;         // attention's input, if that is not the norm of `hidden`; else NULL
} Rows;

// A kind of product: its kernel, which takes a Linear, and the scratch memory that each worker needs for it.
typedef struct {
    Kernel *multiply;
    size_t (*scratch)(const Matrix *m, int64_t rows);
} Products;
static const Products FLOAT_PRODUCTS = {linear, linear_scratch};

typedef struct LayerJob {
    const Layer *layer;
    const Rows *rows;
    void (*attend)(Worker *worker, const struct LayerJob *job);  // NULL for attend_by_request
    size_t attend_scratch;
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
        .queries = {job->qkv + first * qkv_width, size * (1 + layer->gated), qkv_width},
        .out = {job->mixed + first * mixed_width, size, mixed_width},
        .keys = {cache.own, stride, size},
        .values = {cache.own + layer->key_heads * stride, stride, size},
        .prefix_keys = {cache.prefix, prefix_stride, size},
        .prefix_values = {cache.prefix + layer->key_heads * prefix_stride, prefix_stride, size},
        .rows = span.rows, .heads = layer->heads, .key_heads = layer->key_heads, .head_size = size,
        .context = span.context, .tail = span.tail, .mask = span.mask, .slots = span.slots, .shared = span.shared,
        .scale = layer->scale, .gated = layer->gated,
    };
}

typedef struct {
    const float *cos, *sin;
    int64_t turned;
} Angles;  // of one row

static void rotate(float *head, Angles angles) {
    int64_t half = angles.turned / 2;
    for (int64_t d = 0; d < half; d += LANES) {
        int64_t left = half - d;
        vec low = vload_some(head + d, left), high = vload_some(head + half + d, left);
        vec c = vload_some(angles.cos + d, left), s = vload_some(angles.sin + d, left);  // both halves turn by one angle
        vstore_some(head + d, low * c - high * s, left);
        vstore_some(head + half + d, high * c + low * s, left);
    }
}

static void norm_and_rotate(const Layer *layer, float *head, const float *norm, Angles angles) {
    if (norm) {
        float scale = inverse_rms(head, layer->head_size, layer->epsilon);
        for (int64_t d = 0; d < layer->head_size; d++) head[d] = norm[d] * (head[d] * scale);
    }
    rotate(head, angles);
}

static void rope_and_cache(Worker *worker, const LayerJob *job) {
    const Layer *layer = job->layer;
    const Span *spans = job->rows->spans;
    int64_t size = layer->head_size, group = layer->heads / layer->key_heads;
    for (int64_t task; claim(worker, job->rows->rows * layer->key_heads, &task);) {
        int64_t row = task / layer->key_heads, head = task % layer->key_heads, request = 0, first = 0;
        while (row >= first + spans[request].rows) first += spans[request++].rows;
        Attention a = attention_of(job, request, first);
        int64_t turned = job->rows->turned;
        Angles angles = {job->rows->cos + row * turned, job->rows->sin + row * turned, turned};
        for (int64_t i = 0; i < group; i++) norm_and_rotate(layer, row_of(a.queries, head * group + i, row - first), layer->query_norm, angles);
        float *key = row_of(a.queries, a.heads, row - first) + head * size, *value = key + a.key_heads * size;
        int64_t place = spans[request].start - a.shared + row - first;
        norm_and_rotate(layer, key, layer->key_norm, angles);
        __builtin_memcpy(row_of(a.keys, head, place), key, size * 4);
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
    Linear product = {layer->qkv, job->rows->hidden, job->qkv, job->rows->rows, STORE, layer->attention_norm, layer->epsilon};
    if (job->rows->normed) product.x = job->rows->normed, product.norm = NULL;
    job->multiply(worker, &product);
    barrier(worker);
    rope_and_cache(worker, job);
}

static DeltaJob delta_job(const LayerJob *job) {
    const Rows *rows = job->rows;
    return (DeltaJob){job->layer->delta, rows->scans, rows->requests, rows->projected, rows->scalars, job->mixed};
}

static ExpertsJob experts_job(const LayerJob *job) {
    const Layer *layer = job->layer;
    return (ExpertsJob){layer->routing, layer->gate_up, layer->down, job->multiply, job->rows->hidden, job->rows->rows, layer->mlp_norm, layer->epsilon, job->inner};
}

static void attention_phases(Worker *worker, const LayerJob *job) {
    cache_phases(worker, job);
    barrier(worker);
    (job->attend ? job->attend : attend_by_request)(worker, job);
}

// The scalars are few and set the decay of the whole state, so they are never rounded.
static void delta_phases(Worker *worker, const LayerJob *job) {
    const Layer *layer = job->layer;
    const Rows *rows = job->rows;
    DeltaJob scan = delta_job(job);
    linear(worker, &(Linear){layer->delta->scalars, rows->hidden, rows->scalars, rows->rows, STORE, layer->attention_norm, layer->epsilon});
    barrier(worker);
    job->multiply(worker, &(Linear){layer->qkv, rows->hidden, rows->projected, rows->rows, STORE, layer->attention_norm, layer->epsilon});
    barrier(worker);
    gated_delta(worker, &scan);
    barrier(worker);
}

static void layer_phases(Worker *worker, const void *arguments) {
    const LayerJob *job = arguments;
    const Layer *layer = job->layer;
    float *hidden = job->rows->hidden;
    int64_t rows = job->rows->rows;

    (layer->delta ? delta_phases : attention_phases)(worker, job);
    job->multiply(worker, &(Linear){layer->output, job->mixed, hidden, rows, ADD, NULL, 0});
    barrier(worker);
    if (layer->routing.router) {
        ExpertsJob experts = experts_job(job);
        mix_experts(worker, &experts);
        return;
    }
    job->multiply(worker, &(Linear){layer->gate_up, hidden, job->inner, rows, STORE, layer->mlp_norm, layer->epsilon});
    barrier(worker);
    job->multiply(worker, &(Linear){layer->down, job->inner, hidden, rows, ADD, NULL, 0});
}

// The most that a worker needs in any phase.
static size_t layer_scratch(const LayerJob *job, Products products) {
    const Layer *layer = job->layer;
    const Matrix *router = layer->routing.router;
    const int64_t last = router ? router->outputs - 1 : 0;  // a shared expert may have its own size and format
    const Matrix *matrices[] = {layer->qkv, layer->output, layer->gate_up, layer->down, layer->gate_up + last, layer->down + last};
    DeltaJob scan = delta_job(job);
    size_t most = layer->delta ? delta_scratch(&scan) : job->attend_scratch;
    for (int i = 0; i < 6; i++) most = MAX(most, products.scratch(matrices[i], job->rows->rows));
    if (layer->delta) most = MAX(most, linear_scratch(layer->delta->scalars, job->rows->rows));
    return router ? MAX(most, linear_scratch(router, job->rows->rows)) : most;
}

// `job` comes with its layer and rows, and gets its buffers here. The MLP's take the place of attention's.
static bool run_layer(Kernel *phases, LayerJob *job, Products products, int threads) {
    const Layer *layer = job->layer;
    const Rows *rows = job->rows;
    job->multiply = products.multiply;
    ExpertsJob experts = experts_job(job);
    int64_t attending = layer->delta ? 0 : rows->requests;
    size_t split = 0, plans = CEIL_DIV(2 * attending * sizeof(Attention), 128) * 128;
    for (int64_t request = 0; request < attending; request++) {
        Attention a = attention_of(job, request, 0);
        split = MAX(split, split_bytes(&a));
    }
    size_t mixed = rows->rows * layer->output->inputs, qkv = attending ? rows->rows * layer->qkv->outputs : 0;
    size_t carried = attending > 1 ? rows->rows * layer->heads * (MIXED + layer->head_size) : 0;
    size_t inner = layer->routing.router ? experts_floats(&experts) : rows->rows * layer->down->inputs;
    char *shared = allocate(split + plans + MAX(mixed + qkv + carried, inner) * 4);
    if (!shared) return false;
    job->split = (Partial *)shared;
    job->own = (Attention *)(shared + split), job->joint = job->own + attending;
    job->mixed = job->inner = (float *)(shared + split + plans);
    job->qkv = job->mixed + mixed;
    if (attending) plan_attention(job, job->qkv + qkv);

    bool done = run(phases, job, threads, layer_scratch(job, products));
    free(shared);
    return done;
}

static bool decoder_layer(const Layer *layer, const Rows *rows, Products products, int threads) {
    return run_layer(layer_phases, &(LayerJob){layer, rows}, products, threads);
}
