// The integer kernels against the float32 ones, with no Python, so that they can run under an emulator.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "int8/kernels.c"

enum { ROWS = 141, WIDTH = 144, INNER = 200, HEADS = 2, SIZE = WIDTH / HEADS, EARLIER = 5, CAPACITY = EARLIER + ROWS };

static float *random_floats(int count, float mean, float spread) {
    float *values = malloc(count * 4);
    for (int i = 0; i < count; i++) values[i] = mean + spread * (rand() % 2001 - 1000) / 577;
    return values;
}

static float *copy_of(const float *values, int count) { return memcpy(malloc(count * 4), values, count * 4); }

// `got` and `wanted` are compared by how far they are from `before`, or from zero.
static void expect(const char *what, const float *got, const float *wanted, const float *before, int count, double limit) {
    double error = 0, size = 0;
    for (int i = 0; i < count; i++) error += pow(got[i] - wanted[i], 2), size += pow(wanted[i] - (before ? before[i] : 0), 2);
    if (sqrt(error / size) < limit) return;
    printf("%s is off by %f\n", what, sqrt(error / size));
    exit(1);
}

static Matrix *packed(const float *weights, int outputs, int inputs, bool gated) {
    Matrix *m = malloc(sizeof *m);
    *m = (Matrix){.outputs = outputs, .inputs = inputs, .format = F32, .gated = gated};
    const void **rows = calloc(panel_count(m) * PANEL, sizeof *rows);
    for (int i = 0; i < outputs * (1 + gated); i++) rows[gated ? i / 2 / LANES * PANEL + i % 2 * LANES + i / 2 % LANES : i] = weights + i * inputs;
    m->panels = malloc(panel_count(m) * panel_bytes(m));
    run(pack, &(Packing){m, rows, F32}, 1, 0);
    return m;
}

static Matrix *random_matrix(int outputs, int inputs, bool gated) {
    return packed(random_floats(2 * outputs * inputs, 0, 1 / sqrt(inputs)), outputs, inputs, gated);
}

static Matrix *rounded_copy(const Matrix *from, int bits) {
    Matrix *m = memcpy(malloc(sizeof *m), from, sizeof *m);
    if (bits == 4) m->format = INT4;
    m->panels = allocate(bits == 4 ? panel_count(m) * panel_bytes(m) : pvlm_int8_bytes(m));
    run(bits == 4 ? round_to_groups : round_to_int8, &(Rounding){from, m}, 1, 0);
    return m;
}

static void exact_product(const Matrix *m, const float *x, float *out, int rows, int finish) {
    run(linear, &(Linear){m, x, out, rows, finish}, 1, linear_scratch(m, rows));
}

// The rotation turns one input into a block of equal magnitudes, and a row times itself makes every product
// positive. No sum gets larger than that.
static void check_the_largest_sums(void) {
    static float rows[2 * BLOCK][BLOCK], got[2 * BLOCK][2 * BLOCK], wanted[2 * BLOCK][2 * BLOCK];
    for (int i = 0; i < BLOCK; i++) rows[i][i] = 3, rows[BLOCK + i][i] = -5;
    Matrix *m = packed(*rows, 2 * BLOCK, BLOCK, false);
    pvlm_int8_linear(rounded_copy(m, 8), *rows, *got, 2 * BLOCK, 1);
    exact_product(m, *rows, *wanted, 2 * BLOCK, STORE);
    expect("an aligned product", *got, *wanted, NULL, 4 * BLOCK * BLOCK, 0.03);
}

static void check_prefill(void) {
    float *gain = random_floats(WIDTH, 1, 0.1), *x = random_floats(ROWS * WIDTH, 0, 1);
    float *cos = random_floats(ROWS * SIZE, 0.6, 0.1), *sin = random_floats(ROWS * SIZE, 0, 0.5);
    Layer layer = {
        random_matrix(WIDTH + 2 * SIZE, WIDTH, false), random_matrix(WIDTH, WIDTH, false),
        random_matrix(INNER, WIDTH, true), random_matrix(WIDTH, INNER, false),
        gain, gain, gain, gain, HEADS, 1, SIZE, 1e-6, 0.12,
    };
    float *cache = random_floats(2 * CAPACITY * SIZE, 0, 1), *got = copy_of(x, ROWS * WIDTH), *wanted = copy_of(x, ROWS * WIDTH);
    Span span = {ROWS, EARLIER, 0, EARLIER, ROWS};
    Cache buffers = {cache, CAPACITY, cache, CAPACITY};
    pvlm_prefill_layer(&layer, &(Rows){got, cos, sin, SIZE, ROWS, 1, &span, &buffers}, 1);
    decoder_layer(&layer, &(Rows){wanted, cos, sin, SIZE, ROWS, 1, &span, &buffers}, FLOAT_PRODUCTS, 1);
    expect("the prefill's layer", got, wanted, x, ROWS * WIDTH, 0.04);

    span.rows = span.tail = 14;
    for (int bits = 4; bits <= 8; bits += 4) {
        Layer copy = layer;
        const Matrix **matrices[] = {&copy.qkv, &copy.output, &copy.gate_up, &copy.down};
        for (int i = 0; i < 4; i++) *matrices[i] = rounded_copy(*matrices[i], bits);
        got = copy_of(x, ROWS * WIDTH);
        (bits == 4 ? pvlm_int4_layer : pvlm_int8_layer)(&copy, &(Rows){got, cos, sin, SIZE, span.rows, 1, &span, &buffers}, 1);
        expect(bits == 4 ? "the 4-bit layer" : "the 8-bit layer", got, wanted, x, span.rows * WIDTH, bits == 4 ? 0.2 : 0.04);
    }
}

static void exact_attention(Worker *worker, const void *a) { attention(worker, a, allocate(split_bytes(a))); }

static void check_a_tower_in_windows(void) {
    Int8Layer layer = {.heads = HEADS, .head_size = SIZE, .scale = 0.12};
    Int8Matrix *all[] = {&layer.qkv, &layer.output, &layer.up, &layer.down};
    int shapes[][2] = {{3 * WIDTH, WIDTH}, {WIDTH, WIDTH}, {INNER, WIDTH}, {WIDTH, INNER}}, bounds[] = {0, 3, 134, ROWS};
    for (int i = 0; i < 4; i++) {
        all[i]->matrix = random_matrix(shapes[i][0], shapes[i][1], false);
        all[i]->blocks = (const WeightBlock *)rounded_copy(all[i]->matrix, 8)->panels;
    }
    float *x = random_floats(ROWS * WIDTH, 0, 1), *got = copy_of(x, ROWS * WIDTH), *wanted = copy_of(x, ROWS * WIDTH);
    pvlm_encoder_layer(&layer, &(Patches){.hidden = got, .rows = ROWS, .bounds = bounds, .windows = 3}, 1);

    static float qkv[ROWS][3 * WIDTH], mixed[ROWS][WIDTH], inner[ROWS][INNER];
    exact_product(layer.qkv.matrix, x, *qkv, ROWS, STORE);
    for (int window = 0; window < 3; window++) {
        int rows = bounds[window + 1] - bounds[window];
        float *first = qkv[bounds[window]];
        Attention a = {{first, SIZE, 3 * WIDTH}, {first + WIDTH, SIZE, 3 * WIDTH}, {first + 2 * WIDTH, SIZE, 3 * WIDTH},
                       {mixed[bounds[window]], SIZE, WIDTH}, rows, HEADS, HEADS, SIZE, rows, .scale = layer.scale};
        run(exact_attention, &a, 1, 0);
    }
    exact_product(layer.output.matrix, *mixed, wanted, ROWS, ADD);
    exact_product(layer.up.matrix, wanted, *inner, ROWS, GELU_TANH);
    exact_product(layer.down.matrix, *inner, wanted, ROWS, ADD);
    expect("the tower's layer", got, wanted, x, ROWS * WIDTH, 0.04);
}

int main(void) {
    check_the_largest_sums(), check_prefill(), check_a_tower_in_windows();
    printf("ok: %d lanes, %d runs\n", LANES, RUNS);
}
