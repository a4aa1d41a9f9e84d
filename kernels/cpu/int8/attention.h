// Softmax attention in 16-bit integers, with a query in each lane.
//
// No 32-bit sum can overflow: queries and keys are scaled to a norm of at most 2^15, and a chunk's
// 128 weights of 13 bits meet values of 11 bits and a sign.
#pragma once
#include "../attention.h"
#include "dot.h"

enum {
    NORM_LIMIT = 32000, WEIGHT_BITS = 13, VALUE_LIMIT = 2040,
    INTEGER_BLOCK = 2 * LANES,   // queries; a window of 64 patches makes whole blocks
    DOTS = LANES == 16 ? 8 : 4,  // keys, or dimensions, that share each load of the lanes
};

// The rows attend within their own window, if there are any, and else as `attention` says, but with no mask.
typedef struct {
    Attention attention;
    const int32_t *bounds;  // [windows + 1]
    int64_t windows;
} WindowedAttention;

// One head's keys and values, in a worker's scratch memory.
typedef struct {
    int16_t *keys;    // [keys, stride]
    int32_t *values;  // [pairs of keys, stride]
    int64_t stride;
    float key_scale, value_scales[MAX_HEAD];
} IntegerHead;

static Attention window_at(const WindowedAttention *job, int64_t window) {
    Attention a = job->attention;
    if (!job->bounds) return a;
    int64_t first = job->bounds[window];
    a.rows = a.context = job->bounds[window + 1] - first;
    Heads *all[] = {&a.queries, &a.keys, &a.values, &a.out};
    for (int i = 0; i < 4; i++) all[i]->data += first * all[i]->row_stride;
    return a;
}

static Attention largest_window(const WindowedAttention *job) {
    Attention largest = window_at(job, 0);
    for (int64_t window = 1; window < job->windows; window++)
        if (job->bounds[window + 1] - job->bounds[window] > largest.rows) largest = window_at(job, window);
    return largest;
}

INLINE int64_t padded_size(const Attention *a) { return CEIL_DIV(a->head_size, LANES) * LANES; }
INLINE int64_t padded_keys(const Attention *a) { return CEIL_DIV(a->context + a->tail, DOTS) * DOTS; }

static size_t attention_scratch(const WindowedAttention *job) {
    Attention a = largest_window(job);
    return padded_keys(&a) * padded_size(&a) * 4;
}

// The row that pads a ragged step repeats the last one, and gets no weight.
INLINE const float *key_row(const Attention *a, Heads heads, int64_t head, int64_t key) {
    key = MIN(key, a->context + a->tail - 1);
    return row_of(heads, head, a->slots ? a->slots[key] : key);
}

INLINE float squared_norm(const float *row, int64_t size) {
    vec squares = {0};
    for (int64_t d = 0; d < size; d += LANES) squares = vfma(vload_some(row + d, size - d), vload_some(row + d, size - d), squares);
    return sum_across(squares, 1)[0];
}

INLINE float scale_for(float squared) { return MAX(__builtin_sqrtf(squared) / NORM_LIMIT, 1e-15f); }

INLINE void store_shorts(int16_t *to, const float *row, int64_t size, float factor) {
    for (int64_t d = 0; d < size; d += LANES) {
        short_vec shorts = __builtin_convertvector(to_nearest(vload_some(row + d, size - d) * factor), short_vec);
        __builtin_memcpy(to + d, &shorts, sizeof shorts);
    }
}

static void quantize_head(const Attention *a, int64_t head, void *scratch, IntegerHead *to) {
    int64_t size = a->head_size, stride = to->stride = padded_size(a), keys = padded_keys(a);
    to->keys = scratch, to->values = (int32_t *)(to->keys + keys * stride);
    float longest = 0;
    vec factors[MAX_HEAD / LANES] = {0};
    for (int64_t key = 0; key < keys; key++) {
        float squared = squared_norm(key_row(a, a->keys, head, key), size);
        const float *value = key_row(a, a->values, head, key);
        longest = MAX(longest, squared);
        for (int64_t d = 0; d < size; d += LANES) factors[d / LANES] = vmax(factors[d / LANES], vabs(vload_some(value + d, size - d)));
    }
    to->key_scale = scale_for(longest);
    for (int64_t d = 0; d < size; d += LANES) {
        vec scales = vmax(factors[d / LANES] * (1.0f / VALUE_LIMIT), splat(1e-15f));
        vstore(to->value_scales + d, scales), factors[d / LANES] = 1.0f / scales;
    }
    for (int64_t key = 0; key < keys; key++) store_shorts(to->keys + key * stride, key_row(a, a->keys, head, key), size, 1 / to->key_scale);
    for (int64_t key = 0; key < keys; key += 2) {
        const float *first = key_row(a, a->values, head, key), *second = key_row(a, a->values, head, key + 1);
        for (int64_t d = 0; d < size; d += LANES) {
            uvec low = (uvec)to_nearest(vload_some(first + d, size - d) * factors[d / LANES]);
            uvec high = (uvec)to_nearest(vload_some(second + d, size - d) * factors[d / LANES]);
            vstore(to->values + key / 2 * stride + d, (vec)((low & 0xffff) | high << 16));
        }
    }
}

// sums[i] is the dot product of each lane's `count` pairs with those at words + i * across, which stand `along` apart.
INLINE void dot_lanes(ivec lanes[][2], int count, const int32_t *words, int64_t across, int64_t along, vec sums[DOTS][2]) {
    PairSums pairs[DOTS][2];
    UNROLL for (int i = 0; i < DOTS; i++) pairs[i][0] = pairs[i][1] = (PairSums){0};
    _Pragma("GCC unroll 8") for (int step = 0; step < count; step++, words += along)
        UNROLL for (int i = 0; i < DOTS; i++)
            UNROLL for (int v = 0; v < 2; v++)
                pairs[i][v] = dot_pairs(pairs[i][v], lanes[step][v], broadcast_word(words + i * across));
    UNROLL for (int i = 0; i < DOTS; i++)
        UNROLL for (int v = 0; v < 2; v++) sums[i][v] = to_float(total_of(pairs[i][v]));
}

// Gives each lane the factor from its integer scores to logits in base 2.
static void quantize_queries(const Attention *a, Block block, float key_scale, ivec to[][2], vec factors[2]) {
    for (int lane = 0; lane < INTEGER_BLOCK; lane++) {
        const float *query = query_row(a, a->queries, block, MIN(lane, block.count - 1));
        float scale = scale_for(squared_norm(query, a->head_size));
        int16_t shorts[MAX_HEAD];
        store_shorts(shorts, query, a->head_size, 1 / scale);
        for (int pair = 0; pair < a->head_size / 2; pair++) __builtin_memcpy((int32_t *)to[pair] + lane, shorts + 2 * pair, 4);
        factors[lane / LANES][lane % LANES] = scale * key_scale * a->scale * 1.442695f;
    }
}

static void attend_block(const Attention *a, Block block, const IntegerHead *head) {
    const int size = a->head_size;
    const float lowest = -1e30f;  // finite, so that a chunk in which a lane sees nothing weighs nothing
    ivec queries[MAX_HEAD / 2][2], weights[KEY_CHUNK / 2][2];
    vec factors[2], scores[KEY_CHUNK][2];
    Partial result[MIXED + MAX_HEAD];
    quantize_queries(a, block, head->key_scale, queries, factors);
    __builtin_memset(result, 0, (MIXED + size) * sizeof(Partial));
    result[PEAK][0] = result[PEAK][1] = splat(lowest);

    for (int64_t first = 0; first < block.keys; first += KEY_CHUNK) {
        const int count = MIN(KEY_CHUNK, block.keys - first), padded = CEIL_DIV(count, DOTS) * DOTS;
        for (int key = 0; key < padded; key += DOTS)
            dot_lanes(queries, size / 2, (int32_t *)(head->keys + (first + key) * head->stride), head->stride / 2, 1, scores + key);
        hide_keys(a, block, first, count, (float *)scores, INTEGER_BLOCK);
        for (int key = count; key < padded; key++) scores[key][0] = scores[key][1] = splat(-__builtin_inff());

        vec fade[2], share[2];  // of what came before, and of this chunk
        for (int v = 0; v < 2; v++) {
            vec peaks[4] = {splat(lowest), splat(lowest), splat(lowest), splat(lowest)};
            for (int key = 0; key < padded; key += 4)
                UNROLL for (int i = 0; i < 4; i++) peaks[i] = vmax(peaks[i], scores[key + i][v]);
            vec peak = vmax(vmax(peaks[0], peaks[1]), vmax(peaks[2], peaks[3]));
            ivec total = {0};
            for (int key = 0; key < padded; key += 2) {
                ivec low = to_nearest(rough_exp2(vfma(scores[key][v] - peak, factors[v], splat(WEIGHT_BITS))));
                ivec high = to_nearest(rough_exp2(vfma(scores[key + 1][v] - peak, factors[v], splat(WEIGHT_BITS))));
                weights[key / 2][v] = low | high << 16, total += low + high;
            }
            vec higher = vmax(peak, result[PEAK][v]);
            fade[v] = vexp((result[PEAK][v] - higher) * factors[v] * 0.6931472f);
            share[v] = vexp((peak - higher) * factors[v] * 0.6931472f);
            result[PEAK][v] = higher;
            result[TOTAL][v] = vfma(to_float(total), share[v], result[TOTAL][v] * fade[v]);
        }

        for (int d = 0; d < size; d += DOTS) {
            vec sums[DOTS][2];
            dot_lanes(weights, padded / 2, head->values + first / 2 * head->stride + d, 1, head->stride, sums);
            UNROLL for (int i = 0; i < DOTS; i++)
                UNROLL for (int v = 0; v < 2; v++) result[MIXED + d + i][v] = vfma(sums[i][v], share[v], result[MIXED + d + i][v] * fade[v]);
        }
    }
    for (int d = 0; d < size; d++)
        for (int v = 0; v < 2; v++) result[MIXED + d][v] *= head->value_scales[d];
    write_block(a, block, result);
}

static void integer_attention(Worker *worker, const WindowedAttention *job) {
    Attention largest = largest_window(job);
    int64_t blocks = blocks_per_head(&largest, INTEGER_BLOCK), heads = largest.key_heads;
    IntegerHead head;
    for (int64_t task, quantized = -1; claim(worker, MAX(job->windows, 1) * heads * blocks, &task);) {
        Attention a = window_at(job, task / blocks / heads);
        int64_t key_head = task / blocks % heads;
        if (task % blocks >= blocks_per_head(&a, INTEGER_BLOCK)) continue;
        if (quantized != task / blocks) quantize_head(&a, key_head, worker->scratch, &head), quantized = task / blocks;
        attend_block(&a, block_at(&a, key_head * blocks_per_head(&a, INTEGER_BLOCK) + task % blocks, INTEGER_BLOCK), &head);
    }
}
