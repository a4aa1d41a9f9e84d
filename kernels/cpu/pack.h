// The packed form of a weight matrix.
//
// Outputs are grouped into panels two vectors wide, and a panel is stored input by input, so that a
// product reads it once from start to end. In bfloat16 a 32-bit lane holds one weight of each of the
// two vectors: a shift and a mask widen them. A gated matrix puts the gate in the first vector and
// the up projection in the second.
#pragma once
#include "team.h"

enum { PANEL = 2 * LANES, DEPTH_STEP = 16 };  // inputs are padded with zeros to a whole step
enum { BF16, F16, F32 };

typedef struct {
    char *panels;
    const float *bias;  // [panels, PANEL] in the panels' order, or NULL
    int64_t outputs, inputs, format, gated;
} Matrix;

INLINE int64_t step_bytes(int format) { return PANEL * (format == F32 ? 4 : 2); }
INLINE int64_t padded_depth(const Matrix *m) { return CEIL_DIV(m->inputs, DEPTH_STEP) * DEPTH_STEP; }
INLINE int64_t panel_bytes(const Matrix *m) { return padded_depth(m) * step_bytes(m->format); }
INLINE int64_t panel_count(const Matrix *m) { return CEIL_DIV(m->outputs, m->gated ? LANES : PANEL); }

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

// A bit for each format that holds all of the values unchanged.
static int exact_formats(const float *values, int64_t count) {
    uint32_t low_bits = 0;
    for (int64_t i = 0; i < count; i++) low_bits |= bits_of(values[i]) & 0xffff;
    int64_t halves = 0;
    while (halves < count && from_f16(to_f16(values[halves])) == values[halves]) halves++;
    return (low_bits == 0) << BF16 | (halves == count) << F16 | 1 << F32;
}

typedef struct {
    const Matrix *matrix;
    const float *const *rows;  // [panels * PANEL] the weights of each packed output; NULL for padding
} Packing;

static void pack(Worker *worker, const void *arguments) {
    const Packing *job = arguments;
    const Matrix *m = job->matrix;
    for (int64_t panel; claim(worker, panel_count(m), &panel);) {
        const float *const *rows = job->rows + panel * PANEL;
        for (int64_t step = 0; step < padded_depth(m); step += DEPTH_STEP) {
            char *to = m->panels + panel * panel_bytes(m) + step * step_bytes(m->format);
            for (int column = 0; column < PANEL; column++) {
                int lane_half = column % LANES * 2 + column / LANES;
                for (int k = 0; k < DEPTH_STEP; k++) {
                    float weight = rows[column] && step + k < m->inputs ? rows[column][step + k] : 0;
                    if (m->format == BF16) ((uint16_t *)to)[k * PANEL + lane_half] = bits_of(weight) >> 16;
                    else if (m->format == F16) ((uint16_t *)to)[k * PANEL + column] = to_f16(weight);
                    else ((float *)to)[k * PANEL + column] = weight;
                }
            }
        }
    }
}
