// Weights in 4 or 8 bits, and how a packed matrix is rounded to them.
//
// A weight is `step * (level - zero)`, and a step with its zero is a range. A panel is its groups of 32 inputs
// one after another, with an output in each lane.
//
// What we round has a range for each group. In INT4 its step and its zero take a byte each. In INT8 the step is
// a bfloat16, and the zero is the middle level. That makes 4.5 and 8.5 bits a weight.
//
// The stored formats hold a quantised checkpoint's own levels and ranges. The step is a float32. The zero is the
// low byte of the range's last word, which is the step's own word if every step leaves that byte free.
#pragma once
#include "pack.h"

enum {
    ZERO_UNITS = 16,  // a 4-bit zero is stored in sixteenths of a level
    TOP_4_BIT_LEVEL = 15, MIDDLE_8_BIT_LEVEL = 128,
};

typedef uvec Word[2];  // of each output of a panel. A group has as many as a level has bits

typedef struct {
    uvec ranges;  // the step and any zero of the first half of the panel, and above them those of the second
    Word levels[];
} WeightGroup;  // of INT8 or INT4

INLINE int64_t group_bytes(int format) { return sizeof(vec) + level_bytes(format); }

INLINE const WeightGroup *group_at(const void *panel, int64_t group, int format) {
    return (const WeightGroup *)((const char *)panel + group * group_bytes(format));
}

INLINE const Word *levels_at(const Matrix *m, const char *panel, int64_t group, const int format) {
    return (const Word *)(panel + levels_offset(m, group, format));
}

// Which input of its group a word's field is for. In INT4, the low halves of its bytes hold four neighbours.
INLINE int input_of_field(int word, int field, const int format) {
    return 32 / bits_in(format) * word + (format == INT4 ? field / 2 + field % 2 * 4 : field);
}

// A field's level, divided by its `field_unit`. An integer is masked out of its word and not shifted down, unless it
// is the top one, which would be taken for a sign. An FP8's bits are moved to where a float32 has them.
INLINE vec field_of(uvec word, int field, const int format) {
    const int bits = bits_in(format);
    if (format == STORED_FP8) return (vec)((uvec)((ivec)(word << (24 - 8 * field)) >> 4) & 0x87f00000u);
    return to_float((ivec)((field + 1) * bits == 32 ? word >> (32 - bits) : word & ((1u << bits) - 1) << field * bits));
}

// FP8's is 2^120, by which an input could overflow. So its step has the other half.
#define HALF_FP8_UNIT 0x1p60f
INLINE float field_unit(int field, const int format) {
    if (format == STORED_FP8) return HALF_FP8_UNIT;
    return (field + 1) * bits_in(format) == 32 ? 1 : 1.0f / (1 << field * bits_in(format));
}

// A 4-bit step's byte is a float32's five low exponent bits and three mantissa bits: from 2^-31 to almost 2.
enum { STEP_SHIFT = 20, SMALLEST_STEP_BITS = 96 << 23 };
INLINE vec step_of(uvec byte) { return (vec)(byte << STEP_SHIFT | SMALLEST_STEP_BITS); }

INLINE void load_range(uvec ranges, int half, const int format, vec *step, vec *zero) {
    if (format == INT8) *step = (vec)(half ? ranges & 0xffff0000u : ranges << 16), *zero = splat(MIDDLE_8_BIT_LEVEL);
    else *step = step_of(ranges >> 16 * half & 255), *zero = to_float((ivec)(ranges >> (16 * half + 8) & 255)) * (1.0f / ZERO_UNITS);
}

INLINE void load_group_range(const Matrix *m, const char *panel, int64_t group, int half, const int format, vec *step, vec *zero) {
    if (!is_stored(format)) return load_range(group_at(panel, group, format)->ranges, half, format, step, zero);
    const Word *end = levels_at(m, panel, group >> m->span_shift << m->span_shift, format);
    if (format == STORED_FP8) *step = (vec)end[-1][half] * HALF_FP8_UNIT, *zero = splat(0);
    else *step = (vec)(end[-m->range_words][half] & (m->range_words == 1 ? ~255u : ~0u)), *zero = to_float((ivec)(end[-1][half] & 255));
}

INLINE void widen_group(const Matrix *m, const char *panel, int64_t group, vec w[2][GROUP], const int format) {
    const Word *words = levels_at(m, panel, group, format);
    for (int half = 0; half < 2; half++) {
        vec step, zero;
        load_group_range(m, panel, group, half, format, &step, &zero);
        for (int word = 0; word < bits_in(format); word++)
            UNROLL for (int field = 0; field < 32 / bits_in(format); field++) {
                vec level = field_of(words[word][half], field, format) * field_unit(field, format);
                w[half][input_of_field(word, field, format)] = (level - zero) * step;
            }
    }
}

// Runs `call` with a constant in place of a format that has groups.
#define WITH_FORMAT(format, call, ...)                                  \
    switch (format) {                                                   \
        case INT8: call(__VA_ARGS__, INT8); break;                      \
        case INT4: call(__VA_ARGS__, INT4); break;                      \
        case STORED_INT8: call(__VA_ARGS__, STORED_INT8); break;        \
        case STORED_INT4: call(__VA_ARGS__, STORED_INT4); break;        \
        case STORED_FP8: call(__VA_ARGS__, STORED_FP8); break;          \
    }

// A group's weights from a panel of any format. Past the last input they are zero.
static void load_group(const Matrix *m, int64_t panel, int64_t group, vec w[2][GROUP]) {
    const char *from = m->panels + panel * panel_bytes(m);
    const int format = m->format, count = MAX(0, MIN(GROUP, m->inputs - group * GROUP));
    if (count && has_groups(format)) WITH_FORMAT(format, widen_group, m, from, group, w)
    else for (int i = 0; i < count; i++) {
        const char *step = from + (group * GROUP + i) * step_bytes(format);
        __builtin_prefetch(step + 4 * GROUP * step_bytes(format), 0, 2);
        load_weights(format, step, &w[0][i], &w[1][i]);
    }
    for (int i = count; i < GROUP; i++) w[0][i] = w[1][i] = splat(0);
}

INLINE vec clamp(vec x, float low, float high) { return vmin(vmax(x, splat(low)), splat(high)); }
INLINE vec rounded(vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
INLINE uvec whole(vec x) { return (uvec)__builtin_convertvector(x, ivec); }
INLINE vec level_of(vec weight, vec inverse_step, vec zero, const int format) {
    return rounded(clamp(vfma(weight, inverse_step, zero), 0, (1 << bits_in(format)) - 1));
}

// A step somewhat finer than the range asks for often errs less, as does a zero that is moved by the
// mean error, so a few of each are tried.
static uvec choose_4_bit_range(const vec w[GROUP]) {
    vec low = {0}, high = {0}, least_error = splat(__builtin_inff());
    for (int i = 0; i < GROUP; i++) low = vmin(low, w[i]), high = vmax(high, w[i]);
    vec spanning = clamp((high - low) * (1.0f / TOP_4_BIT_LEVEL), 0x1p-30f, 1.75f);
    uvec nearest = ((uvec)spanning - SMALLEST_STEP_BITS + (1 << (STEP_SHIFT - 1))) >> STEP_SHIFT, best = nearest;
    for (int finer = 0; finer < 2; finer++)
        for (int side = -1; side <= 1; side++) {
            vec step = step_of(nearest - finer), inverse = 1.0f / step, squares = {0}, errors = {0};
            vec zero = TOP_4_BIT_LEVEL / 2.0f - (low + high) * 0.5f * inverse + side * 0.3f;
            for (int i = 0; i < GROUP; i++) {
                vec error = level_of(w[i], inverse, zero, INT4) - vfma(w[i], inverse, zero);
                squares = vfma(error, error, squares), errors += error;
            }
            vec error = (squares - errors * errors * (1.0f / GROUP)) * step * step;
            uvec units = whole(rounded(clamp((zero + errors * (1.0f / GROUP)) * (float)ZERO_UNITS, 0, 255)));
            uvec is_better = (uvec)(error < least_error);
            best = (best & ~is_better) | (((nearest - finer) | units << 8) & is_better);
            least_error = vmin(least_error, error);
        }
    return best;
}

// The step is rounded up, so that the largest weight still has a level.
static uvec choose_8_bit_range(const vec w[GROUP]) {
    vec largest = splat(0x1p-60f);
    for (int i = 0; i < GROUP; i++) largest = vmax(largest, vabs(w[i]));
    return ((uvec)(largest * (1.0f / 127)) + 0xffff) >> 16;
}

INLINE void round_group(vec w[2][GROUP], WeightGroup *to, const int format) {
    const int bits = bits_in(format);
    uvec (*choose_range)(const vec *) = format == INT8 ? choose_8_bit_range : choose_4_bit_range;
    to->ranges = choose_range(w[0]) | choose_range(w[1]) << 16;
    for (int half = 0; half < 2; half++) {
        vec step, zero;
        load_range(to->ranges, half, format, &step, &zero);
        vec inverse = 1.0f / step;
        for (int word = 0; word < bits; word++) {
            uvec levels = {0};
            UNROLL for (int field = 0; field < 32 / bits; field++)
                levels |= whole(level_of(w[half][input_of_field(word, field, format)], inverse, zero, format)) << bits * field;
            to->levels[word][half] = levels;
        }
    }
}

typedef struct {
    const Matrix *from, *to;  // of one shape
} Rounding;

static void round_to_groups(Worker *worker, const void *arguments) {
    const Rounding *job = arguments;
    const Matrix *m = job->to;
    for (int64_t panel; claim(worker, panel_count(m), &panel);)
        for (int64_t group = 0; group < group_count(m); group++) {
            WeightGroup *to = (WeightGroup *)group_at(m->panels + panel * panel_bytes(m), group, m->format);
            vec w[2][GROUP];
            load_group(job->from, panel, group, w);
            if (m->format == INT8) round_group(w, to, INT8);
            else round_group(w, to, INT4);
        }
}
