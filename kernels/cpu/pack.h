// The packed form of a weight matrix.
//
// Outputs are grouped into panels two vectors wide, and a panel is stored input by input, so that a
// product reads it once from start to end. In bfloat16 a 32-bit lane holds one weight of each of the
// two vectors: a shift and a mask widen them. A gated matrix puts the gate in the first vector and
// the up projection in the second.
#pragma once
#include "team.h"

enum { PANEL = 2 * LANES, DEPTH_STEP = 16 };  // inputs are padded with zeros to a whole step
enum { BF16, F16, F32, INT8, INT4, STORED_INT8, STORED_INT4, STORED_FP8 };  // groups.h has all but the first three
enum { GROUP = 32 };                                                        // inputs that share a scale in those

typedef struct {
    char *panels;
    const float *bias;  // [panels, PANEL] in the panels' order, or NULL
    int64_t outputs, inputs, format, gated;
    int64_t span_shift, range_words;  // in a stored format, a range has this many words, and serves 2^span_shift groups
    const int32_t *order;             // the input of each column; NULL if column i is for input i
} Matrix;

INLINE int64_t step_bytes(int format) { return PANEL * (format == F32 ? 4 : 2); }
INLINE int64_t padded_depth(const Matrix *m) { return CEIL_DIV(m->inputs, DEPTH_STEP) * DEPTH_STEP; }
INLINE bool has_groups(int format) { return format >= INT8; }
INLINE bool is_stored(int format) { return format >= STORED_INT8; }
INLINE int bits_in(int format) { return format == INT4 || format == STORED_INT4 ? 4 : 8; }
INLINE int64_t level_bytes(int format) { return 2 * bits_in(format) * sizeof(vec); }  // of a group
INLINE int64_t group_count(const Matrix *m) { return CEIL_DIV(m->inputs, GROUP); }

// Where a group's levels begin in its panel. Each range stands before the first group that it serves.
INLINE int64_t levels_offset(const Matrix *m, int64_t group, int format) {
    int64_t ranges = is_stored(format) ? ((group >> m->span_shift) + 1) * m->range_words * 2 : group + 1;
    return group * level_bytes(format) + ranges * sizeof(vec);
}

INLINE int64_t panel_bytes(const Matrix *m) {
    if (!has_groups(m->format)) return padded_depth(m) * step_bytes(m->format);
    return levels_offset(m, group_count(m) - 1, m->format) + level_bytes(m->format);
}
INLINE int64_t panel_count(const Matrix *m) { return CEIL_DIV(m->outputs, m->gated ? LANES : PANEL); }

// A row's values for the columns from `first` on. Past the last they are zero.
INLINE vec load_columns(const float *row, int64_t width, const int32_t *order, int64_t first) {
    if (!order) return vload_some(row + first, width - first);
    float lanes[LANES] = {0};
    for (int lane = 0; lane < MIN(LANES, width - first); lane++) lanes[lane] = row[order[first + lane]];
    return vload(lanes);
}

INLINE void load_weights(int format, const char *from, vec *first, vec *second) {
    if (format == BF16) {
        uvec pairs = (uvec)vload(from);
        *first = (vec)(pairs << 16), *second = (vec)(pairs & 0xffff0000u);
    } else if (format == F16) {
        *first = vload_f16(from), *second = vload_f16(from + 2 * LANES);
    } else {
        *first = vload(from), *second = vload(from + 4 * LANES);
    }
}

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    __builtin_memcpy(&bits, &x, 4);
    return bits;
}

typedef struct {
    const float *values;
    int64_t count;
    atomic_int *formats;  // a bit for each format; those that would change a value are cleared
} FormatCheck;

static void check_formats(Worker *worker, const void *arguments) {
    const FormatCheck *job = arguments;
    const int64_t part = 1 << 16;
    for (int64_t task; *job->formats && claim(worker, CEIL_DIV(job->count, part), &task);) {
        const float *values = job->values + task * part;
        int64_t count = MIN(part, job->count - task * part), halves = 0;
        uint32_t low_bits = 0;
        for (int64_t i = 0; i < count; i++) low_bits |= bits_of(values[i]) & 0xffff;
        if (*job->formats >> F16 & 1)
            while (halves < count && from_f16(to_f16(values[halves])) == values[halves]) halves++;
        *job->formats &= (low_bits == 0) << BF16 | (halves == count) << F16 | 1 << F32;
    }
}

typedef struct {
    const Matrix *matrix;
    const void *const *rows;  // [panels * PANEL] the weights of each packed output; NULL for padding
    int source;               // their format: F32, or the matrix's own
} Packing;

// One output's next `count` weights.
INLINE void pack_step(const char *from, int count, char *to, int column, const int source, const int format) {
    int place = format == BF16 ? column % LANES * 2 + column / LANES : column;
    for (int k = 0; k < count; k++, place += PANEL) {
        float weight = 0;
        if (source == F32) __builtin_memcpy(&weight, from + 4 * k, 4);
        if (source != F32) __builtin_memcpy(to + 2 * place, from + 2 * k, 2);
        else if (format == F32) ((float *)to)[place] = weight;
        else ((uint16_t *)to)[place] = format == BF16 ? bits_of(weight) >> 16 : to_f16(weight);
    }
}

// The same for a whole step of the two bfloat16 outputs that share a lane, at half the moves.
INLINE void pack_lane(const char *first, const char *second, uint32_t *to) {
    uint32_t low[DEPTH_STEP / 2], high[DEPTH_STEP / 2];
    __builtin_memcpy(low, first, sizeof low), __builtin_memcpy(high, second, sizeof high);
    UNROLL for (int k = 0; k < DEPTH_STEP / 2; k++) {
        to[2 * k * LANES] = (low[k] & 0xffff) | high[k] << 16;
        to[(2 * k + 1) * LANES] = low[k] >> 16 | (high[k] & 0xffff0000u);
    }
}

INLINE void pack_panel(const Packing *job, int64_t panel, const int source, const int format) {
    const Matrix *m = job->matrix;
    const char *const *rows = (const char *const *)job->rows + panel * PANEL;
    char *to = m->panels + panel * panel_bytes(m);
    for (int64_t first = 0; first < m->inputs; first += DEPTH_STEP, to += DEPTH_STEP * step_bytes(format)) {
        if (source == BF16 && rows[PANEL - 1] && first + DEPTH_STEP <= m->inputs) {  // padding comes last
            for (int lane = 0; lane < LANES; lane++) {
                const char *low = rows[lane] + 2 * first, *high = rows[LANES + lane] + 2 * first;
                __builtin_prefetch(low + 256), __builtin_prefetch(high + 256);
                pack_lane(low, high, (uint32_t *)to + lane);
            }
            continue;
        }
        __builtin_memset(to, 0, DEPTH_STEP * step_bytes(format));
        for (int column = 0; column < PANEL; column++) {
            if (!rows[column]) continue;
            const char *from = rows[column] + first * (source == F32 ? 4 : 2);
            __builtin_prefetch(from + 256);
            if (first + DEPTH_STEP <= m->inputs) pack_step(from, DEPTH_STEP, to, column, source, format);
            else pack_step(from, m->inputs - first, to, column, source, format);
        }
    }
}

static void pack(Worker *worker, const void *arguments) {
    const Packing *job = arguments;
    for (int64_t panel; claim(worker, panel_count(job->matrix), &panel);) {
        if (job->source == BF16) pack_panel(job, panel, BF16, BF16);
        else if (job->source == F16) pack_panel(job, panel, F16, F16);
        else if (job->matrix->format == BF16) pack_panel(job, panel, F32, BF16);
        else if (job->matrix->format == F16) pack_panel(job, panel, F32, F16);
        else pack_panel(job, panel, F32, F32);
    }
}
