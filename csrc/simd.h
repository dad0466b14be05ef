// Vectors of floats as wide as the compiler's target allows, and the few functions the kernels need on them.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float UnalignedVec __attribute__((vector_size(4 * LANES), aligned(4)));

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T most(T a, T b) { return a > b ? a : b; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// The first `count` floats, and zeros. Memory past them is not touched.
INLINE Vec load(const float* from, Index count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float lanes[LANES] = {};
    for (Index i = 0; i < count; i++) lanes[i] = from[i];
    return load(lanes);
}

INLINE void store(float* to, Vec v, Index count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, v);
    float lanes[LANES];
    store(lanes, v);
    for (Index i = 0; i < count; i++) to[i] = lanes[i];
}

// Calls body(offset, count) for each vector of a row. Only the last call has a count that the compiler cannot see.
template <class Body> INLINE void each_vector(Index length, Body body) {
    Index at = 0;
    for (; at + LANES <= length; at += LANES) body(at, Index{LANES});
    if (at < length) body(at, length - at);
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Bits{__VA_ARGS__})
#endif

using EachLane = std::make_integer_sequence<int, LANES>;

template <int... I> INLINE Bits lane_numbers(std::integer_sequence<int, I...>) { return Bits{I...}; }
INLINE Vec first_lanes(Vec v, Index count) { return lane_numbers(EachLane{}) < int32_t(count) ? v : Vec{}; }

template <int STEP, int... I> INLINE Vec swap_lanes(Vec v, std::integer_sequence<int, I...>) {
    return SHUFFLE(v, v, (I ^ STEP)...);
}

template <int STEP = LANES / 2> INLINE float sum(Vec v) {
    if constexpr (STEP == 0) return v[0];
    else return sum<STEP / 2>(v + swap_lanes<STEP>(v, EachLane{}));
}

template <int STEP, int... I> INLINE void swap_blocks(Vec& a, Vec& b, std::integer_sequence<int, I...>) {
    Vec low = SHUFFLE(a, b, (I & STEP ? LANES + I - STEP : I)...);
    b = SHUFFLE(a, b, (I & STEP ? LANES + I : I + STEP)...);
    a = low;
}

// Transposes a square by swapping its off-diagonal halves, then their halves, and so on.
template <int STEP = LANES / 2> INLINE void transpose(Vec (&square)[LANES]) {
    UNROLL for (int row = 0; row < LANES; row++)
        if (!(row & STEP)) swap_blocks<STEP>(square[row], square[row + STEP], EachLane{});
    if constexpr (STEP > 1) transpose<STEP / 2>(square);
}

// 2^x for x <= 0, within 2e-7 relative. Below 2^-60 it is zero, because denormal products are very slow. NaN stays.
INLINE Vec exp2_negative(Vec x) {
    const float rounder = 12582912.0f + 127;  // adding it leaves round(x) + 127 in the low bits
    Vec shifted = x + rounder, f = x - (shifted - rounder);
    Vec p = f * 1.327648720e-3f + 9.675546686e-3f;
    p = (((p * f + 5.550713279e-2f) * f + 2.402211963e-1f) * f + 6.931469670e-1f) * f + 1.000000072f;
    typedef uint32_t Unsigned __attribute__((vector_size(4 * LANES)));
    return x < -60.0f ? Vec{} : p * (Vec)((Unsigned)shifted << 23);
}

constexpr float LOG2_E = 1.4426950408889634f;

INLINE Vec magnitude_to_6(Vec x) { return least((Vec)((Bits)x & 0x7fffffff), splat(6)); }

// The normal distribution's mass beyond a, for 0 <= a <= 6: a minimax fit of its logarithm.
INLINE Vec normal_tail(Vec a) {
    Vec p = ((a * 6.119656998e-6f - 3.248292114e-5f) * a - 4.946910055e-4f) * a + 7.508243835e-3f;
    return exp2_negative((((p * a - 5.278464985e-2f) * a - 4.591203154e-1f) * a - 1.151114964f) * a - 0.9999998223f);
}

// The exact (erf) GELU, within float rounding.
INLINE Vec gelu(Vec x) {
    Vec a = magnitude_to_6(x);
    return (x < 0.0f ? Vec{} : x) - a * normal_tail(a);
}

INLINE Vec gelu_slope(Vec x) {
    Vec a = magnitude_to_6(x);
    Vec below_zero = normal_tail(a) - a * 0.3989422804f * exp2_negative(a * a * (-0.5f * LOG2_E));
    return x < 0.0f ? below_zero : 1.0f - below_zero;
}
