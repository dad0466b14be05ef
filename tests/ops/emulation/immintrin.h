// Stands in for the compiler's header, so that the AVX-512, VNNI and AMX builds of csrc/packed.cpp run on any x86
// processor. Each function does, a lane at a time, what Intel's manual says of its instruction.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

typedef int32_t __m128i __attribute__((vector_size(16)));
typedef int32_t __m256i __attribute__((vector_size(32)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256bh __attribute__((vector_size(32)));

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
    sum += (__m512)((__m512i)a & -65536) * (__m512)((__m512i)b & -65536);  // these products are exact
    return sum + (__m512)((__m512i)a << 16) * (__m512)((__m512i)b << 16);
}

// To nearest, ties to even. A denormal becomes zero, and NaN stays NaN.
static uint16_t to_bfloat16(float value) {
    const uint32_t bits = element<uint32_t>(value, 0);
    if (std::isnan(value)) return bits >> 16 | 0x40;
    return bits & 0x7f800000 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 & 0x8000;
}

EMULATED __m256bh _mm512_cvtneps_pbh(__m512 a) {
    __m256bh halves;
    for (int i = 0; i < 16; i++) halves[i] = to_bfloat16(a[i]);
    return halves;
}

EMULATED __m512bh _mm512_cvtne2ps_pbh(__m512 upper, __m512 lower) {
    __m512bh halves;
    for (int i = 0; i < 16; i++) halves[i] = to_bfloat16(lower[i]), halves[16 + i] = to_bfloat16(upper[i]);
    return halves;
}

EMULATED __m512i _mm512_permutexvar_epi16(__m512i order, __m512i a) {
    return (__m512i)__builtin_shuffle((__m512bh)a, (__m512bh)order);
}

EMULATED __m512i _mm512_maskz_cvtepu16_epi32(uint16_t mask, __m256i a) {
    __m512i words;
    for (int lane = 0; lane < 16; lane++) words[lane] = mask >> lane & 1 ? element<uint16_t>(a, lane) : 0;
    return words;
}

// AMX, with tiles of 16 rows of 64 bytes only. As on the processor, using one that is not configured is fatal.
static thread_local struct {
    bool configured;
    __m512i rows[8][16];
} tiles;

static __m512i* tile_rows(int tile) { return tiles.configured ? tiles.rows[tile] : (abort(), nullptr); }

EMULATED void _tile_loadconfig(const void* config) {
    uint8_t wanted[64] = {1};
    for (int tile = 0; tile < 8; tile++) wanted[16 + 2 * tile] = 64, wanted[48 + tile] = 16;
    tiles.configured = memcmp(config, wanted, 64) == 0;
}

EMULATED void _tile_release() { tiles.configured = false; }
EMULATED void _tile_zero(int tile) { memset(tile_rows(tile), 0, 16 * 64); }

EMULATED void _tile_loadd(int tile, const void* from, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy(tile_rows(tile) + row, (const char*)from + row * stride, 64);
}

EMULATED void _tile_stored(int tile, void* to, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy((char*)to + row * stride, tile_rows(tile) + row, 64);
}

EMULATED void _tile_dpbusd(int sums, int a, int b) {
    __m512i *to = tile_rows(sums), *left = tile_rows(a), *right = tile_rows(b);
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++) to[row] = _mm512_dpbusd_epi32(to[row], __m512i{} + left[row][k], right[k]);
}

EMULATED void _tile_dpbf16ps(int sums, int a, int b) {
    __m512i *to = tile_rows(sums), *left = tile_rows(a), *right = tile_rows(b);
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++) {
            const __m512i word = __m512i{} + left[row][k];
            to[row] = (__m512i)_mm512_dpbf16_ps((__m512)to[row], (__m512bh)word, (__m512bh)right[k]);
        }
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
