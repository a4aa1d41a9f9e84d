// The kernels against plain loops, with no Python, so that they can run under an emulator.
#include <math.h>
#include <stdio.h>

#include "kernels.c"

enum { ROWS = 15, INPUTS = 37, OUTPUTS = 21, KEYS = 150, SIZE = 16 };

static void fill(float *values, int count) {
    for (int i = 0; i < count; i++) values[i] = (rand() % 255 - 127) / 128.0f;  // exact in 16 bits
}

static void expect(const char *what, double got, double wanted) {
    if (fabs(got - wanted) < 1e-4) return;
    printf("%s: %f, not %f\n", what, got, wanted);
    exit(1);
}

static void check_linear(int format) {
    static float weights[OUTPUTS][INPUTS], x[ROWS][INPUTS], out[ROWS][OUTPUTS];
    const void *rows[OUTPUTS + PANEL] = {0};
    fill(*weights, OUTPUTS * INPUTS), fill(*x, ROWS * INPUTS);
    for (int i = 0; i < OUTPUTS; i++) rows[i] = weights[i];
    atomic_int formats = 7;
    pvlm_check_formats(*weights, OUTPUTS * INPUTS, &formats, 1);
    expect("formats", formats, 7);
    Matrix matrix = {.outputs = OUTPUTS, .inputs = INPUTS, .format = format};
    matrix.panels = malloc(pvlm_packed_bytes(&matrix));
    pvlm_pack(&matrix, rows, F32, 1);
    pvlm_linear(&matrix, *x, *out, ROWS, GELU_TANH, 1);
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < OUTPUTS; i++) {
            double sum = 0;
            for (int k = 0; k < INPUTS; k++) sum += x[row][k] * weights[i][k];
            expect("linear", out[row][i], sum / 2 * (1 + tanh(sqrt(2 / M_PI) * (sum + 0.044715 * pow(sum, 3)))));
        }

    for (int grouped = INT8; grouped <= INT4; grouped++) {
        Matrix copy = {.outputs = OUTPUTS, .inputs = INPUTS, .format = grouped};
        copy.panels = allocate(pvlm_packed_bytes(&copy));
        pvlm_round(&matrix, &copy, 1);
        pvlm_linear(&copy, *x, *out, ROWS, STORE, 1);
        for (int row = 0; row < ROWS; row++)
            for (int i = 0; i < OUTPUTS; i++) {
                double sum = 0;
                for (int k = 0; k < INPUTS; k++) {
                    vec group[2][GROUP];
                    load_group(&copy, i / PANEL, k / GROUP, group);
                    float weight = group[i % PANEL / LANES][k % GROUP][i % LANES];
                    expect("rounding", fabs(weight - weights[i][k]) < (grouped == INT8 ? 0.005 : 0.2), 1);
                    sum += x[row][k] * weight;
                }
                expect("a product in groups", out[row][i], sum);
            }
    }
}

static void check_attention(void) {
    static float q[ROWS][SIZE], k[KEYS][SIZE], v[KEYS][SIZE], out[ROWS][SIZE];
    fill(*q, ROWS * SIZE), fill(*k, KEYS * SIZE), fill(*v, KEYS * SIZE);
    Attention job = {{*q, 0, SIZE}, {*k, 0, SIZE}, {*v, 0, SIZE}, {*out, 0, SIZE}, ROWS, 1, 1, SIZE,
                     .context = KEYS - ROWS, .tail = ROWS, .scale = 1};
    pvlm_attention(&job, 1);
    for (int row = 0; row < ROWS; row++) {
        double total = 0, mixed[SIZE] = {0};
        for (int key = 0; key <= KEYS - ROWS + row; key++) {
            double score = 0;
            for (int d = 0; d < SIZE; d++) score += q[row][d] * k[key][d];
            total += exp(score);
            for (int d = 0; d < SIZE; d++) mixed[d] += exp(score) * v[key][d];
        }
        for (int d = 0; d < SIZE; d++) expect("attention", out[row][d], mixed[d] / total);
    }
}

int main(void) {
    for (int format = BF16; format <= F32; format++) check_linear(format);
    check_attention();
    puts("ok");
}
