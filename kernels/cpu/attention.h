// Softmax attention with a query in each lane.
//
// Keys and values are only ever broadcast, so they are read where they lie, through an index if
// there is one, and the softmax needs no sum across lanes. The query heads that share a key head
// share its loads. Keys are cut into chunks at fixed positions and the chunks are merged in order,
// whether one thread works through them or many do, so a row's result does not depend on how many
// rows run with it. That also lets several requests work through the chunks of a shared prefix
// together, each in its own lanes, and then go on alone from where they stand.
#pragma once
#include <float.h>

#include "team.h"

enum {
    QUERY_VECTORS = 3, QUERY_BLOCK = QUERY_VECTORS * LANES,  // twelve sums fill AVX2's registers
    KEY_CHUNK = 128, VALUE_RUN = 16, HEAD_STEP = 8, MAX_HEAD = 256, SPLIT_BLOCKS = 4,
    FEW_QUERIES = 3, FEW_VECTORS = 4, KEYS_AHEAD = 16,
};

typedef struct {
    float *data;
    int64_t head_stride, row_stride;
} Heads;

typedef struct {
    Heads queries, keys, values, out;
    int64_t rows, heads, key_heads, head_size;
    int64_t context;       // every row sees the first `context` keys
    int64_t tail;          // this many follow, if any, and end with the rows' own; a row sees them up to its own,
    const uint8_t *mask;   // and only where this [rows, tail] mask is set, if there is one
    const int64_t *slots;  // where each key lies; NULL if key i is in slot i
    float scale;
    int64_t shared;        // slots below this are rows of the prefix, and the rest are rows of `keys` and `values`
    Heads prefix_keys, prefix_values;
    // For attend_blocks. `carried` has each query's Partial: an `unfinished` job writes it in place of `out`, and one
    // with `chunks_done` starts from it.
    Heads carried;
    int64_t unfinished, chunks_done;
    int64_t gated;  // a gate follows each query, and the output is multiplied by its sigmoid
    int64_t window;  // if set, a row sees only the keys that are fewer than this many places from its own
} Attention;

// Attention to some of the keys, for one block of queries: [PEAK], [TOTAL], then a row per dimension.
typedef vec Partial[QUERY_VECTORS];
enum { PEAK, TOTAL, MIXED };

typedef struct {
    int64_t key_head, first, count;  // queries are numbered row * group + head in the group
    int64_t keys;                    // how many its last row can see
    int vectors;
} Block;

INLINE float *row_of(Heads h, int64_t head, int64_t row) { return h.data + head * h.head_stride + row * h.row_stride; }
INLINE int64_t group_of(const Attention *a) { return a->heads / a->key_heads; }
INLINE int64_t blocks_per_head(const Attention *a, int width) { return CEIL_DIV(a->rows * group_of(a), width); }
INLINE int64_t chunk_count(const Attention *a) { return CEIL_DIV(a->context + a->tail, KEY_CHUNK); }

// Few rows make too few blocks to keep the threads busy. Then each chunk is a task, and its result
// waits in a shared buffer of this size. Zero means that each block is a task.
static size_t split_bytes(const Attention *a) {
    if (blocks_per_head(a, QUERY_BLOCK) > SPLIT_BLOCKS) return 0;
    return a->key_heads * blocks_per_head(a, QUERY_BLOCK) * (chunk_count(a) * (MIXED + a->head_size) + 1) * sizeof(Partial);
}

static Block block_at(const Attention *a, int64_t index, int width) {
    Block block = {.key_head = index / blocks_per_head(a, width), .first = index % blocks_per_head(a, width) * width};
    block.count = MIN(width, a->rows * group_of(a) - block.first);
    block.keys = a->context + (a->tail ? a->tail - a->rows + CEIL_DIV(block.first + block.count, group_of(a)) : 0);
    block.vectors = CEIL_DIV(block.count, LANES);
    return block;
}

static float *query_row(const Attention *a, Heads heads, Block block, int lane) {
    int64_t query = block.first + lane, group = group_of(a);
    return row_of(heads, block.key_head * group + query % group, query / group);
}

static void transpose_queries(const Attention *a, Block block, vec to[][QUERY_VECTORS]) {
    __builtin_memset(to, 0, a->head_size * sizeof *to);
    for (int lane = 0; lane < block.count; lane++) {
        const float *query = query_row(a, a->queries, block, lane);
        for (int d = 0; d < a->head_size; d++) ((float *)to[d])[lane] = query[d];
    }
}

// `scores` is [keys, width].
static void hide_keys(const Attention *a, Block block, int64_t first, int count, float *scores, int width) {
    if (first + count <= a->context) return;
    for (int lane = 0; lane < block.count; lane++) {
        int64_t row = (block.first + lane) / group_of(a);
        int64_t own = a->context + a->tail - a->rows + row;
        for (int64_t key = MAX(first, a->mask ? a->context : own + 1); key < first + count; key++)
            if (key > own || !a->mask[row * a->tail + key - a->context])
                scores[(key - first) * width + lane] = -__builtin_inff();
    }
}

static void hide_far_keys(const Attention *a, Block block, int64_t first, int count, vec scores[][QUERY_VECTORS]) {
    for (int lane = 0; lane < block.count; lane++) {
        int64_t own = a->context + a->tail - a->rows + (block.first + lane) / group_of(a) - first;
        for (int64_t key = MIN(own - a->window, count - 1); key >= 0; key--) ((float *)scores[key])[lane] = -__builtin_inff();
        for (int64_t key = MAX(own + a->window, 0); key < count; key++) ((float *)scores[key])[lane] = -__builtin_inff();
    }
}

// Where `count` keys or values lie. Past the last key, that one is repeated.
static void find_rows(const Attention *a, Block block, Heads own, Heads prefix, int64_t first, int count, const float **rows) {
    const bool is_own = first >= a->shared;
    if (!a->slots && first + count <= (is_own ? block.keys : MIN(a->shared, block.keys))) {
        const float *row = row_of(is_own ? own : prefix, block.key_head, first - is_own * a->shared);
        for (int i = 0; i < count; i++, row += (is_own ? own : prefix).row_stride) rows[i] = row;
        return;
    }
    for (int i = 0; i < count; i++) {
        int64_t key = MIN(first + i, block.keys - 1), slot = a->slots ? a->slots[key] : key;
        rows[i] = slot >= a->shared ? row_of(own, block.key_head, slot - a->shared) : row_of(prefix, block.key_head, slot);
    }
}

// A core has only a few reads from memory under way, so it must never stop asking. The arithmetic on each row
// therefore fetches the one that is KEYS_AHEAD further on: a chunk's keys, its values, and then the next chunk's keys.
INLINE void fetch_row(const float *row, const int size) {
    for (int line = 0; line < size; line += 16) __builtin_prefetch(row + line, 0, 3);
}

// The weighted sum of the values. Each run of them is passed over several times, and must stay in L1.
INLINE void mix_values(int count, const float *const *values, vec weights[][QUERY_VECTORS], Partial *out, const int vectors, const int size) {
    const int step = REGISTERS == 32 || vectors == 1 ? HEAD_STEP : HEAD_STEP / 2, passes = size / step;
    const float *const *next = values + KEYS_AHEAD;
    for (int start = 0, wait = passes; start < count; start += VALUE_RUN)
        for (int d = 0; d < size; d += step) {
            vec sums[HEAD_STEP][QUERY_VECTORS];
            UNROLL for (int i = 0; i < step; i++)
                UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = start ? out[MIXED + d + i][v] : splat(0);
            _Pragma("GCC unroll 2") for (int key = start; key < MIN(start + VALUE_RUN, count); key++) {
                if (!--wait) fetch_row(*next++, size), wait = passes;
                const float *value = values[key] + d;
                UNROLL for (int i = 0; i < step; i++)
                    UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = vfma(splat(value[i]), weights[key][v], sums[i][v]);
            }
            UNROLL for (int i = 0; i < step; i++)
                UNROLL for (int v = 0; v < vectors; v++) out[MIXED + d + i][v] = sums[i][v];
        }
}

// With few queries most lanes would idle, so here they hold a value's dimensions. Each sum is the same.
INLINE void mix_for_few(int few, int count, const float *const *values, vec weights[][QUERY_VECTORS], Partial *out, const int size) {
    const float *const *next = values + KEYS_AHEAD;
    const int passes = few / FEW_QUERIES * size / (FEW_VECTORS * LANES);
    vec mixed[QUERY_BLOCK][MAX_HEAD / LANES];
    for (int start = 0, wait = passes; start < count; start += VALUE_RUN)
        for (int first = 0; first < few; first += FEW_QUERIES)
            for (int d = 0; d < size / LANES; d += FEW_VECTORS) {
                vec sums[FEW_QUERIES][FEW_VECTORS];
                UNROLL for (int i = 0; i < FEW_QUERIES; i++)
                    UNROLL for (int v = 0; v < FEW_VECTORS; v++) sums[i][v] = start ? mixed[first + i][d + v] : splat(0);
                for (int key = start; key < MIN(start + VALUE_RUN, count); key++) {
                    if (!--wait) fetch_row(*next++, size), wait = passes;
                    UNROLL for (int v = 0; v < FEW_VECTORS; v++) {
                        vec value = computed_here(vload(values[key] + (d + v) * LANES));
                        UNROLL for (int i = 0; i < FEW_QUERIES; i++) sums[i][v] = vfma(value, splat(((float *)weights[key])[first + i]), sums[i][v]);
                    }
                }
                UNROLL for (int i = 0; i < FEW_QUERIES; i++)
                    UNROLL for (int v = 0; v < FEW_VECTORS; v++) mixed[first + i][d + v] = sums[i][v];
            }
    __builtin_memset(out + MIXED, 0, size * sizeof *out);
    for (int d = 0; d < size; d++)
        for (int query = 0; query < few; query++) ((float *)out[MIXED + d])[query] = ((float *)mixed[query])[d];
}

INLINE void attend_fixed(const Attention *a, Block block, int64_t first, const float *const *keys, vec queries[][QUERY_VECTORS], Partial *out, const int vectors, const int size) {
    const int step = REGISTERS == 32 || vectors == 1 ? HEAD_STEP : HEAD_STEP / 2, passes = size / step;
    const int count = MIN(KEY_CHUNK, block.keys - first);
    vec scores[KEY_CHUNK][QUERY_VECTORS];
    for (int key = 0; key < count; key += step) {
        vec sums[HEAD_STEP][QUERY_VECTORS] = {0};
        _Pragma("GCC unroll 1") for (int part = 0; part < step; part++) {
            fetch_row(keys[key + part + KEYS_AHEAD], size);
            _Pragma("GCC unroll 4") for (int d = part * passes; d < (part + 1) * passes; d++)
                UNROLL for (int i = 0; i < step; i++)
                    UNROLL for (int v = 0; v < vectors; v++)
                        sums[i][v] = vfma(splat(keys[key + i][d]), queries[d][v], sums[i][v]);
        }
        UNROLL for (int i = 0; i < step; i++)
            UNROLL for (int v = 0; v < vectors; v++) scores[key + i][v] = sums[i][v] * a->scale;
    }
    hide_keys(a, block, first, count, (float *)scores, QUERY_BLOCK);
    if (a->window) hide_far_keys(a, block, first, count, scores);

    for (int v = 0; v < vectors; v++) {
        vec peak = splat(-FLT_MAX), total = splat(0);  // finite, so that a hidden chunk weighs nothing
        for (int key = 0; key < count; key++) peak = vmax(peak, scores[key][v]);
        for (int key = 0; key < count; key++) total += scores[key][v] = vexp(scores[key][v] - peak);
        out[PEAK][v] = peak, out[TOTAL][v] = total;
    }

    const int few = CEIL_DIV(block.count, FEW_QUERIES) * FEW_QUERIES;
    if (vectors == 1 && 4 * few <= 3 * LANES && size % (FEW_VECTORS * LANES) == 0) mix_for_few(few, count, keys + KEY_CHUNK, scores, out, size);
    else mix_values(count, keys + KEY_CHUNK, scores, out, vectors, size);
}

INLINE void attend_sized(const Attention *a, Block block, int64_t first, vec queries[][QUERY_VECTORS], Partial *out, const int size) {
    const float *keys[2 * KEY_CHUNK + KEYS_AHEAD], **values = keys + KEY_CHUNK;  // in the order of their reading
    find_rows(a, block, a->keys, a->prefix_keys, first, KEY_CHUNK, keys);
    find_rows(a, block, a->values, a->prefix_values, first, KEY_CHUNK, values);
    find_rows(a, block, a->keys, a->prefix_keys, first + KEY_CHUNK, KEYS_AHEAD, values + KEY_CHUNK);

    if (block.vectors == 1) attend_fixed(a, block, first, keys, queries, out, 1, size);
    else if (block.vectors == 2) attend_fixed(a, block, first, keys, queries, out, 2, size);
    else attend_fixed(a, block, first, keys, queries, out, 3, size);
}

static void attend_chunk(const Attention *a, Block block, int64_t chunk, vec queries[][QUERY_VECTORS], Partial *out) {
    if (a->head_size == 64) attend_sized(a, block, chunk * KEY_CHUNK, queries, out, 64);
    else if (a->head_size == 128) attend_sized(a, block, chunk * KEY_CHUNK, queries, out, 128);
    else attend_sized(a, block, chunk * KEY_CHUNK, queries, out, a->head_size);
}

static void merge(const Attention *a, Block block, Partial *into, Partial *next) {
    for (int v = 0; v < block.vectors; v++) {
        vec peak = vmax(into[PEAK][v], next[PEAK][v]);
        vec fade = vexp(into[PEAK][v] - peak), share = vexp(next[PEAK][v] - peak);
        into[PEAK][v] = peak;
        for (int i = TOTAL; i < MIXED + a->head_size; i++) into[i][v] = vfma(next[i][v], share, into[i][v] * fade);
    }
}

static void write_block(const Attention *a, Block block, Partial *result) {
    for (int v = 0; v < block.vectors; v++)
        for (int d = 0; d < a->head_size; d++) result[MIXED + d][v] /= result[TOTAL][v];
    for (int lane = 0; lane < block.count; lane++) {
        float *out = query_row(a, a->out, block, lane);
        for (int d = 0; d < a->head_size; d++) out[d] = ((float *)result[MIXED + d])[lane];
        const float *gate = query_row(a, a->queries, block, lane) + a->head_size;
        for (int d = 0, left = a->head_size; a->gated && left > 0; d += LANES, left -= LANES)
            vstore_some(out + d, vload_some(out + d, left) * sigmoid(vload_some(gate + d, left)), left);
    }
}

static void store_partial(const Attention *a, Block block, Partial *from) {
    for (int lane = 0; lane < block.count; lane++) {
        float *to = query_row(a, a->carried, block, lane);
        for (int i = 0; i < MIXED + a->head_size; i++) to[i] = ((float *)from[i])[lane];
    }
}

static void load_partial(const Attention *a, Block block, Partial *to) {
    __builtin_memset(to, 0, (MIXED + a->head_size) * sizeof(Partial));
    for (int lane = 0; lane < block.count; lane++) {
        const float *from = query_row(a, a->carried, block, lane);
        for (int i = 0; i < MIXED + a->head_size; i++) ((float *)to[i])[lane] = from[i];
    }
}

INLINE int64_t block_count_of(const Attention *a) { return a->key_heads * blocks_per_head(a, QUERY_BLOCK); }

// Several jobs in one phase, with a task for each block of queries.
static void attend_blocks(Worker *worker, const Attention *jobs, int64_t count) {
    int64_t tasks = 0;
    for (int64_t i = 0; i < count; i++) tasks += block_count_of(jobs + i);
    vec queries[MAX_HEAD][QUERY_VECTORS];
    Partial result[MIXED + MAX_HEAD], next[MIXED + MAX_HEAD];
    for (int64_t index; claim(worker, tasks, &index);) {
        const Attention *a = jobs;
        while (index >= block_count_of(a)) index -= block_count_of(a++);
        Block block = block_at(a, index, QUERY_BLOCK);
        transpose_queries(a, block, queries);
        if (a->chunks_done) load_partial(a, block, result);
        else attend_chunk(a, block, 0, queries, result);
        for (int64_t chunk = MAX(1, a->chunks_done); chunk * KEY_CHUNK < block.keys; chunk++) {
            attend_chunk(a, block, chunk, queries, next);
            merge(a, block, result, next);
        }
        if (a->unfinished) store_partial(a, block, result);
        else write_block(a, block, result);
    }
}

// `split` is a buffer of split_bytes(a).
static void attention(Worker *worker, const Attention *a, Partial *split) {
    if (!split_bytes(a)) {
        attend_blocks(worker, a, 1);
        return;
    }
    int64_t blocks = block_count_of(a), chunks = chunk_count(a), size = MIXED + a->head_size;
    vec queries[MAX_HEAD][QUERY_VECTORS];
    int64_t *merged = (int64_t *)(split + blocks * chunks * size);  // by block: how many chunks its first result has
    Partial next[MIXED + MAX_HEAD];
    for (int64_t task, transposed = -1, in_turn = -1; claim(worker, blocks * chunks, &task);) {
        int64_t index = task / chunks, chunk = task % chunks;
        Block block = block_at(a, index, QUERY_BLOCK);
        if (chunk * KEY_CHUNK >= block.keys) continue;
        if (transposed != index) transpose_queries(a, block, queries), transposed = index;
        bool merges = chunk && task == in_turn;  // this worker has had all the chunks before it
        attend_chunk(a, block, chunk, queries, merges ? next : split + task * size);
        if (merges) merge(a, block, split + index * chunks * size, next);
        if (merges || !chunk) merged[index] = chunk + 1, in_turn = task + 1;
    }
    barrier(worker);
    for (int64_t index; claim(worker, blocks, &index);) {
        Block block = block_at(a, index, QUERY_BLOCK);
        Partial *result = split + index * chunks * size;
        for (int64_t chunk = merged[index]; chunk * KEY_CHUNK < block.keys; chunk++) merge(a, block, result, result + chunk * size);
        write_block(a, block, result);
    }
}
