// Vectors of floats as wide as the compiler's target allows, and the few functions the kernels need on them.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#ifndef UNROLL  // the tests' builds define it as nothing, to compile faster
#define UNROLL _Pragma("GCC unroll 32")
#endif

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
typedef uint32_t Unsigned __attribute__((vector_size(4 * LANES)));
typedef float UnalignedVec __attribute__((vector_size(4 * LANES), aligned(4)));

template <class T> INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T most(T a, T b) { return a > b ? a : b; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

INLINE Vec square_root(Vec v) {
    for (int lane = 0; lane < LANES; lane++) v[lane] = __builtin_sqrtf(v[lane]);
    return v;
}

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

template <int STEP = LANES / 2> INLINE float largest(Vec v) {
    if constexpr (STEP == 0) return v[0];
    else return largest<STEP / 2>(most(v, swap_lanes<STEP>(v, EachLane{})));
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

// Lane i of the result combines all the lanes of rows[i]. That takes a third of the steps of reducing each row alone.
template <int STEP = LANES / 2, class Combine> INLINE Vec reduce_rows(Vec (&rows)[LANES], Combine combine) {
    UNROLL for (int row = 0; row < STEP; row++) {
        swap_blocks<STEP>(rows[row], rows[row + STEP], EachLane{});
        rows[row] = combine(rows[row], rows[row + STEP]);
    }
    if constexpr (STEP > 1) return reduce_rows<STEP / 2>(rows, combine);
    else return rows[0];
}

INLINE Vec sum_rows(Vec (&rows)[LANES]) { return reduce_rows(rows, [](Vec a, Vec b) { return a + b; }); }
INLINE Vec largest_of_rows(Vec (&rows)[LANES]) { return reduce_rows(rows, [](Vec a, Vec b) { return most(a, b); }); }

// The functions below work on N vectors at once, step by step. Each is one long chain of dependent operations, and the
// processor cannot look far enough ahead to overlap one call with the next.
#define EACH UNROLL for (int i = 0; i < N; i++)
constexpr int SEVERAL = 4;

template <int N, int TERMS> INLINE void polynomial(Vec (&x)[N], const float (&highest_first)[TERMS]) {
    Vec p[N];
    EACH p[i] = splat(highest_first[0]);
    UNROLL for (int term = 1; term < TERMS; term++) EACH p[i] = p[i] * x[i] + highest_first[term];
    EACH x[i] = p[i];
}

// 2^x for -126 < x <= 0, within 2e-7 relative. NaN stays.
template <int N> INLINE void exp2_normal(Vec (&x)[N]) {
    const float rounder = 12582912.0f + 127;  // adding it leaves round(x) + 127 in the low bits
    Vec shifted[N];
    EACH shifted[i] = x[i] + rounder;
    EACH x[i] -= shifted[i] - rounder;
    polynomial(x, {1.327648720e-3f, 9.675546686e-3f, 5.550713279e-2f, 2.402211963e-1f, 6.931469670e-1f, 1.000000072f});
    EACH x[i] *= (Vec)((Unsigned)shifted[i] << 23);
}

// The same for any x <= 0. Below 2^-60 it is zero, because denormal products are very slow.
template <int N> INLINE void exp2_or_zero(Vec (&x)[N]) {
    Bits tiny[N];
    EACH tiny[i] = x[i] < -60.0f;
    exp2_normal(x);
    EACH x[i] = (Vec)((Bits)x[i] & ~tiny[i]);
}

constexpr float LOG2_E = 1.4426950408889634f;

INLINE Vec magnitude_to_6(Vec x) { return least((Vec)((Bits)x & 0x7fffffff), splat(6)); }

// The normal distribution's mass beyond a, for 0 <= a <= 6: a minimax fit of its logarithm.
template <int N> INLINE void normal_tail(Vec (&a)[N]) {
    polynomial(a, {2.503337820e-5f, -6.991597905e-4f, 7.853794868e-3f, -5.307031597e-2f, -4.590140536e-1f,
                   -1.151128847f, -0.9999995474f});
    exp2_normal(a);
}

// The exact (erf) GELU, within 3e-7.
template <int N> INLINE void gelu(Vec (&x)[N]) {
    Vec tail[N];
    EACH tail[i] = magnitude_to_6(x[i]);
    normal_tail(tail);
    EACH x[i] = (x[i] < 0.0f ? Vec{} : x[i]) - magnitude_to_6(x[i]) * tail[i];
}

template <int N> INLINE void gelu_slope(Vec (&x)[N]) {
    Vec tail[N], density[N];
    EACH tail[i] = magnitude_to_6(x[i]);
    EACH density[i] = tail[i] * tail[i] * (-0.5f * LOG2_E);
    normal_tail(tail);
    exp2_normal(density);
    EACH tail[i] -= magnitude_to_6(x[i]) * 0.3989422804f * density[i];
    EACH x[i] = x[i] < 0.0f ? tail[i] : 1.0f - tail[i];
}

// Calls body(first, vectors) with room for SEVERAL vectors for as long as `count` allows, then with room for one.
template <class Body> INLINE void in_groups(Index count, Body body) {
    Vec several[SEVERAL], one[1];
    Index first = 0;
    for (; first + SEVERAL <= count; first += SEVERAL) body(first, several);
    for (; first < count; first++) body(first, one);
}

// The head of such a body: `x` is the room, N vectors of it, for items `first` onward.
#define GROUP [&]<int N>(Index first, Vec(&x)[N]) __attribute__((always_inline))
