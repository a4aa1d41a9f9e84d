// Integer dot products: what differs between the instruction sets.
//
// Each 32-bit lane holds four bytes or two 16-bit values, and sums their products with the other operand's.
#pragma once
#include "../simd.h"

typedef int16_t short_vec __attribute__((vector_size(LANES * 2)));

INLINE ivec iload(const void *from) { return (ivec)vload(from); }

INLINE ivec broadcast_word(const void *from) {
    int32_t word;
    __builtin_memcpy(&word, from, 4);
    return word + (ivec){0};
}

// x86 multiplies unsigned bytes by signed ones, so inputs are stored with INPUT_OFFSET added.
#if defined(__aarch64__)
enum { INPUT_OFFSET = 0 };
INLINE ivec to_nearest(vec x) { return vcvtnq_s32_f32(x); }
INLINE ivec dot_bytes(ivec sums, ivec inputs, ivec weights) { return vdotq_s32(sums, (int8x16_t)inputs, (int8x16_t)weights); }

typedef struct { ivec low, high; } PairSums;
INLINE PairSums dot_pairs(PairSums sums, ivec a, ivec b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (PairSums){vmlal_s16(sums.low, vget_low_s16(x), vget_low_s16(y)), vmlal_high_s16(sums.high, x, y)};
}
INLINE ivec total_of(PairSums sums) { return vpaddq_s32(sums.low, sums.high); }

#else
enum { INPUT_OFFSET = 128 };
#if defined(__AVX512F__)
#define X86(name) _mm512_##name
typedef __m512i native;
#else
#define X86(name) _mm256_##name
typedef __m256i native;
#endif
INLINE ivec to_nearest(vec x) { return (ivec)X86(cvtps_epi32)(x); }
typedef ivec PairSums;
INLINE ivec total_of(PairSums sums) { return sums; }

#if defined(__AVX512VNNI__)
INLINE ivec dot_bytes(ivec sums, ivec inputs, ivec weights) { return (ivec)_mm512_dpbusd_epi32((native)sums, (native)inputs, (native)weights); }
INLINE ivec dot_pairs(ivec sums, ivec a, ivec b) { return (ivec)_mm512_dpwssd_epi32((native)sums, (native)a, (native)b); }
#elif defined(__AVXVNNI__)
INLINE ivec dot_bytes(ivec sums, ivec inputs, ivec weights) { return (ivec)_mm256_dpbusd_avx_epi32((native)sums, (native)inputs, (native)weights); }
INLINE ivec dot_pairs(ivec sums, ivec a, ivec b) { return (ivec)_mm256_dpwssd_avx_epi32((native)sums, (native)a, (native)b); }
#else
// Without VNNI, bytes are multiplied into two 16-bit sums a lane, and widening those costs as much
// again. So eight steps are added in 16 bits first; quantize.h has the bounds that make that exact.
#define NARROW_SUMS

// Integer adds may be reordered, and the compiler would keep so many products waiting that they spill.
INLINE ivec in_order(ivec sums) {
#ifndef EMULATED
    __asm__("" : "+v"(sums));
#endif
    return sums;
}

INLINE ivec dot_pairs(ivec sums, ivec a, ivec b) { return in_order(sums + (ivec)X86(madd_epi16)((native)a, (native)b)); }
INLINE ivec dot_bytes(ivec sums, ivec inputs, ivec weights) {
    return in_order((ivec)X86(add_epi16)((native)sums, X86(maddubs_epi16)((native)inputs, (native)weights)));
}
INLINE ivec widen(ivec sums) { return (ivec)X86(madd_epi16)((native)sums, X86(set1_epi16)(1)); }
#endif
#endif

#ifndef NARROW_SUMS
INLINE ivec widen(ivec sums) { return sums; }
#endif

// 2^x to one part in 10,000, for x up to 126.
INLINE vec rough_exp2(vec x) {
    const float round = 0x1.8p23f;  // adding this leaves the nearest integer in the low bits
    x = vmax(x, splat(-80.0f));
    vec shifted = x + round, rest = x - (shifted - round);
    vec series = vfma(vfma(vfma(splat(0.05517167f), rest, splat(0.24261112f)), rest, splat(0.69326099f)), rest, splat(0.99992807f));
    return (vec)((uvec)series + ((uvec)shifted << 23));
}
