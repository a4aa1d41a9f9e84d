// AVX-512 and VNNI as plain loops, after Intel's description of each instruction, so that their builds run on any
// CPU with AVX2. Include it ahead of the kernels, with -DEMULATE_AVX512, -DEMULATE_VNNI or both.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

#define EMULATED
#ifdef EMULATE_AVX512
#define __AVX512F__ 1
enum { WORDS = 16 };
#else
enum { WORDS = 8 };
#endif

typedef float floats __attribute__((vector_size(4 * WORDS)));
typedef long long integers __attribute__((vector_size(4 * WORDS)));
typedef union {
    integers all;
    int32_t words[WORDS];
    int16_t shorts[2 * WORDS];
    int8_t bytes[4 * WORDS];
    uint8_t unsigned_bytes[4 * WORDS];
} Register;

#define FLOATS(value) ({ floats out; for (int i = 0; i < WORDS; i++) out[i] = (value); out; })
#define LANES_OF(part, value) ({ Register out; for (size_t i = 0; i < sizeof out / sizeof *out.part; i++) out.part[i] = (value); out.all; })
#define BINARY(name, part, value) \
    static inline integers name(integers x, integers y) { Register a = {x}, b = {y}; return LANES_OF(part, value); }
#define BYTES(i) (a.unsigned_bytes[i] * b.bytes[i])

BINARY(add_shorts, shorts, a.shorts[i] + b.shorts[i])
BINARY(subtract_shorts, shorts, a.shorts[i] - b.shorts[i])
BINARY(add_words, words, (uint32_t)a.words[i] + b.words[i])
BINARY(madd, words, (uint32_t)(a.shorts[2 * i] * b.shorts[2 * i]) + a.shorts[2 * i + 1] * b.shorts[2 * i + 1])
BINARY(maddubs, shorts, fmax(INT16_MIN, fmin(INT16_MAX, BYTES(2 * i) + BYTES(2 * i + 1))))
BINARY(dot_of_bytes, words, BYTES(4 * i) + BYTES(4 * i + 1) + BYTES(4 * i + 2) + BYTES(4 * i + 3))

#ifdef EMULATE_AVX512
static inline floats set_floats(float x) { return FLOATS(x); }
static inline floats fused(floats a, floats b, floats c) { return FLOATS(fmaf(a[i], b[i], c[i])); }
static inline floats larger(floats a, floats b) { return FLOATS(a[i] > b[i] ? a[i] : b[i]); }
static inline floats smaller(floats a, floats b) { return FLOATS(a[i] < b[i] ? a[i] : b[i]); }
static inline floats from_halves(__m256i x) { return FLOATS(_cvtsh_ss(((__v16hu)x)[i])); }
static inline integers nearest(floats x) { return LANES_OF(words, lrintf(x[i])); }
static inline integers set_shorts(int16_t x) { return LANES_OF(shorts, x); }
#define _mm512_set1_ps set_floats
#define _mm512_fmadd_ps fused
#define _mm512_max_ps larger
#define _mm512_min_ps smaller
#define _mm512_cvtph_ps from_halves
#define _mm512_cvtps_epi32 nearest
#define _mm512_set1_epi16 set_shorts
#define _mm512_add_epi16 add_shorts
#define _mm512_sub_epi16 subtract_shorts
#define _mm512_madd_epi16 madd
#define _mm512_maddubs_epi16 maddubs
#endif

#ifdef EMULATE_VNNI
#ifdef EMULATE_AVX512
#define __AVX512VNNI__ 1
#else
#define __AVXVNNI__ 1
#endif
#define _mm512_dpbusd_epi32(sums, a, b) add_words(sums, dot_of_bytes(a, b))
#define _mm512_dpwssd_epi32(sums, a, b) add_words(sums, madd(a, b))
#define _mm256_dpbusd_avx_epi32 _mm512_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 _mm512_dpwssd_epi32
#endif
