// Stands in for the compiler's header, so that the AVX-512 and VNNI builds of csrc/packed.cpp run on any x86 processor.
// Each function does, a lane at a time, what Intel's manual says of its instruction.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

typedef int32_t __m128i __attribute__((vector_size(16)));
typedef int32_t __m256i __attribute__((vector_size(32)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));

#define EMULATED static __attribute__((noinline, unused))

template <class T, class V> static T element(const V& vector, int index) {
    T value;
    memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof(T), sizeof(T));
    return value;
}

// Unsigned bytes of `a` times signed bytes of `b`, summed over `count` bytes from `first`.
template <class V> static int byte_products(const V& a, const V& b, int first, int count) {
    int total = 0;
    for (int i = first; i < first + count; i++) total += element<uint8_t>(a, i) * element<int8_t>(b, i);
    return total;
}

EMULATED __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
    for (int lane = 0; lane < 16; lane++) sum[lane] += byte_products(a, b, 4 * lane, 4);
    return sum;
}

EMULATED __m256i _mm256_dpbusd_avx_epi32(__m256i sum, __m256i a, __m256i b) {
    for (int lane = 0; lane < 8; lane++) sum[lane] += byte_products(a, b, 4 * lane, 4);
    return sum;
}

EMULATED __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
    __m512bh sums;
    for (int lane = 0; lane < 32; lane++) {
        const int total = byte_products(a, b, 2 * lane, 2);
        sums[lane] = total > 32767 ? 32767 : total < -32768 ? -32768 : total;
    }
    return (__m512i)sums;
}

EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
    __m512i sums{};
    for (int i = 0; i < 32; i++) sums[i / 2] += element<int16_t>(a, i) * element<int16_t>(b, i);
    return sums;
}

EMULATED __m128i _mm512_maskz_cvtepi32_epi8(uint16_t mask, __m512i a) {
    uint8_t bytes[16];
    for (int lane = 0; lane < 16; lane++) bytes[lane] = mask >> lane & 1 ? a[lane] : 0;
    return element<__m128i>(bytes, 0);
}

EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    auto widened = [](uint16_t half) { return element<float>(uint32_t(half) << 16, 0); };
    for (int i = 31; i >= 0; i--) sum[i / 2] = std::fma(widened(a[i]), widened(b[i]), sum[i / 2]);
    return sum;
}

// The AVX2 instructions that the AVX-VNNI build also uses.
EMULATED __m256i _mm256_set1_epi32(int32_t value) { return __m256i{} + value; }

EMULATED __m256i _mm256_set1_epi64x(int64_t value) {
    __m256i lanes;
    for (int lane = 0; lane < 8; lane++) lanes[lane] = element<int32_t>(value, lane % 2);
    return lanes;
}

EMULATED __m256i _mm256_shuffle_epi8(__m256i a, __m256i order) {
    uint8_t bytes[32];
    for (int i = 0; i < 32; i++) {
        const uint8_t from = element<uint8_t>(order, i);
        bytes[i] = from & 128 ? 0 : element<uint8_t>(a, i / 16 * 16 + from % 16);
    }
    return element<__m256i>(bytes, 0);
}

EMULATED __m256i _mm256_permutevar8x32_epi32(__m256i a, __m256i order) { return __builtin_shuffle(a, order); }
