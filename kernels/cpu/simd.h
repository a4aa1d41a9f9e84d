// One vector type at the width that this build targets, and the few operations the kernels need.
// Built with -ffp-contract=off: a multiply-add is fused where it says vfma and nowhere else, so
// every instance of a loop rounds alike.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, REGISTERS = 32 };
#else
#error "The CPU kernels need AVX2, AVX-512 or NEON."
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));

INLINE vec vload(const void *from) {
    vec v;
    __builtin_memcpy(&v, from, sizeof v);
    return v;
}

INLINE void vstore(void *to, vec v) { __builtin_memcpy(to, &v, sizeof v); }

INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }
INLINE vec vabs(vec x) { return (vec)((uvec)x & 0x7fffffffu); }

// The first `count` lanes, for the ragged end of a row. The other lanes load as zero.
INLINE vec vload_some(const float *from, int64_t count) {
    if (count >= LANES) return vload(from);
    float lanes[LANES] = {0};
    for (int i = 0; i < count; i++) lanes[i] = from[i];
    return vload(lanes);
}

INLINE void vstore_some(float *to, vec v, int64_t count) {
    if (count >= LANES) vstore(to, v);
    else for (int i = 0; i < count; i++) to[i] = v[i];
}

#if defined(__AVX512F__)
INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec vfma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vmax(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec vload_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
#elif defined(__AVX2__)
INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec vfma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec vload_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
#else
INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec vfma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec vmax(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec vmin(vec a, vec b) { return vminq_f32(a, b); }
INLINE vec vload_f16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
#endif

#if defined(__aarch64__)
INLINE void relax(void) { __asm__ volatile("yield"); }
INLINE float from_f16(uint16_t bits) { return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(bits)))[0]; }
INLINE uint16_t to_f16(float x) { return vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(x)))[0]; }
#else
INLINE void relax(void) { _mm_pause(); }
INLINE float from_f16(uint16_t bits) { return _cvtsh_ss(bits); }
INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
#endif

// In unrolled code, GCC would put off a chain of multiply-adds until its end, and spill all their operands.
INLINE vec computed_here(vec x) {
#if defined(__x86_64__) && !defined(EMULATED)
    __asm__ volatile("" : "+v"(x));
#endif
    return x;
}

// Each lane's partner at a distance that is a power of two.
INLINE vec partners(vec x, const int distance) {
    vec swapped;
    UNROLL for (int lane = 0; lane < LANES; lane++) swapped[lane] = x[lane ^ distance];
    return swapped;
}

// Every lane gets the result for the lanes that are a multiple of `distance` away.
INLINE vec max_across(vec x, const int distance) {
    UNROLL for (int step = distance; step < LANES; step *= 2) x = vmax(x, partners(x, step));
    return x;
}

INLINE vec sum_across(vec x, const int distance) {
    UNROLL for (int step = distance; step < LANES; step *= 2) x += partners(x, step);
    return x;
}

// e^x to about one unit in the last place. Below e^-60 it gives zero, which no float32 sum that
// also holds a 1 can tell apart, and which keeps slow denormals out of the products that follow.
INLINE vec vexp(vec x) {
    const float round = 0x1.8p23f;  // adding this leaves the nearest integer in the low bits
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    ivec vanishes = x < splat(-60.0f);
    x = vmin(splat(88.0f), vmax(splat(-60.0f), x));
    vec shifted = vfma(x, splat(0x1.715476p0f), splat(round)), power = shifted - round;
    vec rest = vfma(power, splat(-ln2_low), vfma(power, splat(-ln2_high), x));
    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    vec series = splat(1.0f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = vfma(series, rest, splat(taylor[i]));
    vec result = series * (vec)(((uvec)shifted + 127) << 23);
    return (vec)((ivec)result & ~vanishes);
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + vexp(-x)); }
INLINE vec silu(vec x) { return x / (1.0f + vexp(-x)); }

// 0.5 (1 + tanh u) is the sigmoid of 2u.
INLINE vec gelu_tanh(vec x) {
    vec u = 0.7978845608028654f * vfma(0.044715f * x * x, x, x);
    return x / (1.0f + vexp(-2.0f * u));
}

static float dot(const float *a, const float *b, int64_t size) {
    vec products = {0};
    for (int64_t i = 0; i < size; i += LANES) products = vfma(vload_some(a + i, size - i), vload_some(b + i, size - i), products);
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += products[lane];
    return sum;
}

// The factor by which RMSNorm scales a row.
INLINE float inverse_rms(const float *row, int64_t width, float epsilon) {
    return 1.0f / __builtin_sqrtf(dot(row, row, width) / width + epsilon);
}
