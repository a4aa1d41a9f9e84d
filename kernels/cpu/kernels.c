// What library.py calls. This file is built once for each instruction set. Functions that return
// bool give false when memory ran out.
#include "block.h"

int pvlm_lanes(void) { return LANES; }

bool pvlm_check_formats(const float *values, int64_t count, atomic_int *formats, int threads) {
    return run(check_formats, &(FormatCheck){values, count, formats}, threads, 0);
}

int64_t pvlm_packed_bytes(const Matrix *matrix) { return panel_count(matrix) * panel_bytes(matrix); }

bool pvlm_pack(const Matrix *matrix, const void *const *rows, int source, int threads) {
    return run(pack, &(Packing){matrix, rows, source}, threads, 0);
}

// `to` has the shape of `from`, and a format with groups.
bool pvlm_round(const Matrix *from, const Matrix *to, int threads) {
    return run(round_to_groups, &(Rounding){from, to}, threads, 0);
}

bool pvlm_linear(const Matrix *matrix, const float *x, float *out, int64_t rows, int finish, int threads) {
    return run(linear, &(Linear){matrix, x, out, rows, finish, NULL, 0}, threads, linear_scratch(matrix, rows));
}

typedef struct {
    const Attention *attention;
    Partial *split;
} AttentionJob;

static void attention_alone(Worker *worker, const void *arguments) {
    const AttentionJob *job = arguments;
    attention(worker, job->attention, job->split);
}

bool pvlm_attention(const Attention *a, int threads) {
    AttentionJob job = {a, allocate(split_bytes(a))};
    bool done = job.split && run(attention_alone, &job, threads, 0);
    free(job.split);
    return done;
}

bool pvlm_decoder_layer(const Layer *layer, const Rows *rows, int threads) {
    return decoder_layer(layer, rows, FLOAT_PRODUCTS, threads);
}

// The rows' keys and values alone, as a block drafter needs of its context.
bool pvlm_write_cache(const Layer *layer, const Rows *rows, int threads) {
    return run_layer(cache_phases, &(LayerJob){layer, rows}, FLOAT_PRODUCTS, threads);
}

bool pvlm_block_layer(const BlockParts *parts, const Layer *layer, const Rows *rows, int threads) {
    return block_layer(parts, layer, rows, threads);
}

// Gated DeltaNet alone, which replays the accepted rows of a pass.
bool pvlm_gated_delta(const DeltaJob *job, int threads) { return run(gated_delta, job, threads, delta_scratch(job)); }
