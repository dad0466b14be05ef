// The dot-product instruction of each precision. Only this file and tiles.h name instructions.
//
// A word is 32 bits of consecutive input channels: one float, two bfloat16s or four bytes. A dot product multiplies
// each lane's word of activations by its word of weights, and adds the products to that lane's sum.
#pragma once

#include "../simd.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

typedef uint8_t LaneBytes __attribute__((vector_size(LANES), aligned(1)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

// In an unrolled loop, GCC picks forms of this instruction that overwrite a factor, and then moves and spills the sums.
INLINE Vec dot_floats(Vec sum, Vec a, Vec w) {
#if defined(__AVX512VL__) || (defined(__FMA__) && !defined(__AVX512F__))
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(w));
    return sum;
#else
    return sum + a * w;
#endif
}

// Stores the lowest byte of each lane. GCC makes scalar code of a conversion straight from 32 bits to 8.
INLINE void store_low_bytes(char* to, Bits v) {
#if defined(__AVX512F__)
    *reinterpret_cast<LaneBytes*>(to) = (LaneBytes)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v);
#elif defined(__AVX2__)
    const __m256i halves = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    const __m256i joined = _mm256_permutevar8x32_epi32(halves, _mm256_set1_epi64x(4ll << 32));
    memcpy(to, &joined, LANES);
#elif defined(__ARM_FEATURE_DOTPROD)
    const uint8x16_t low = vqtbl1q_u8((uint8x16_t)v, uint8x16_t{0, 4, 8, 12});
    memcpy(to, &low, LANES);
#else
    *reinterpret_cast<LaneBytes*>(to) = __builtin_convertvector(v, LaneBytes);
#endif
}

// Weights are signed bytes. Activations run from LOWEST_BYTE to LOWEST_BYTE + 255.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr int LOWEST_BYTE = -128;
#else
constexpr int LOWEST_BYTE = 0;
#endif

#if defined(__AVX512VNNI__)
INLINE Bits dot_bytes(Bits sum, Bits a, Bits w) {
    return (Bits)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)w);
}
#elif defined(__AVXVNNI__)
INLINE Bits dot_bytes(Bits sum, Bits a, Bits w) {
    return (Bits)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)w);
}
#elif defined(__ARM_FEATURE_DOTPROD)
INLINE Bits dot_bytes(Bits sum, Bits a, Bits w) { return (Bits)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)w); }
#elif defined(__AVX2__)
// Without VNNI, x86 multiplies bytes into 16-bit sums of two products, and widening those takes a second multiply.
// We add four such sums before widening, so 16 channels take five multiplies instead of eight. pack.h scales the
// weights so that these 16-bit sums cannot overflow, whatever the activations are.
#define SUMS_IN_16_BITS
#if defined(__AVX512F__)
INLINE Shorts dot_byte_pairs(Bits a, Bits w) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)w); }
INLINE Bits widen(Shorts sums) { return (Bits)_mm512_madd_epi16((__m512i)sums, (__m512i)(Shorts{} + 1)); }
INLINE void keep_in_register(Shorts&) {}
#else
INLINE Shorts dot_byte_pairs(Bits a, Bits w) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)w); }
INLINE Bits widen(Shorts sums) { return (Bits)_mm256_madd_epi16((__m256i)sums, (__m256i)(Shorts{} + 1)); }
// All 16 registers are in use, so the compiler must not reorder the sums.
INLINE void keep_in_register(Shorts& sums) { asm volatile("" : "+x"(sums)); }
#endif
#else
INLINE Bits dot_bytes(Bits sum, Bits a, Bits w) {
    UNROLL for (int bit = 0; bit < 32; bit += 8) sum += (a >> bit & 255) * (w << (24 - bit) >> 24);
    return sum;
}
#endif

#if defined(__AVX512BF16__)
#define HAS_BF16
INLINE Vec dot_bfloat16(Vec sum, Bits a, Bits w) {
    return (Vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)w);
}

// Each lane's word holds that lane of both. Rounding is to nearest, ties to even, and NaN stays NaN.
INLINE Vec pair_bfloat16(Vec low, Vec high) {
    const Bits order = lane_numbers(EachLane{}) * 0x10001 + (LANES << 16);
    return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh((__m512)high, (__m512)low));
}

// These two touch only the first `count` values.
INLINE void store_bfloat16(uint16_t* to, Vec v, Index count = LANES) {
    const __m256bh halves = _mm512_cvtneps_pbh((__m512)v);
    memcpy(to, &halves, 2 * count);
}

INLINE Vec load_bfloat16(const uint16_t* from, Index count) {
    __m256i halves{};
    memcpy(&halves, from, 2 * count);
    return (Vec)((Unsigned)_mm512_maskz_cvtepu16_epi32(0xffff, halves) << 16);
}
#endif

#if defined(__AMX_BF16__) || defined(__AMXBF16__)  // GCC's name, and Clang's
#define HAS_TILES
#endif
