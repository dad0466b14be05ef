// The steps between the matrix products, on a few tokens at a time.
#pragma once

#include "../norm.h"
#include "multiply.h"

namespace packed {

// to (+)= norm(from), for at most ENCODED_AT_ONCE tokens. `to` may be `from`.
template <bool ADD> void normalize(Rows from, Index rows, Index width, const Norm norm, Rows to) {
    auto means_of = [&](auto term) __attribute__((always_inline)) {
        Vec totals[LANES];
        for (Index r = 0; r < rows; r++)
            totals[r] = sum_by_lane(from[r], width, [&](Vec x) __attribute__((always_inline)) { return term(r, x); });
        for (Index r = rows; r < LANES; r++) totals[r] = Vec{};
        return sum_rows(totals) * (1.0f / width);
    };
    const Vec mean = means_of([](Index, Vec x) { return x; });
    const Vec variance = means_of([&](Index r, Vec x) { return (x - mean[r]) * (x - mean[r]); });
    const Vec inverse_deviation = 1 / square_root(variance + float(norm.eps));
    for (Index r = 0; r < rows; r++) {
        const Moments m{mean[r], inverse_deviation[r]};
        const float* x = from[r];
        float* out = to[r];
        each_vector(width, [&](Index c, Index n) __attribute__((always_inline)) {
            const Vec unit = (load(x + c, n) - m.mean) * m.inverse_deviation;
            const Vec y = unit * load(norm.weight + c, n) + load(norm.bias + c, n);
            store(out + c, ADD ? y + load(out + c, n) : y, n);
        });
    }
}

// GELU within 6e-4, in half the operations: a minimax fit of the normal distribution up to 3.75, where it reaches 1.
template <int N> INLINE void rough_gelu(Vec (&x)[N]) {
    Vec clamped[N], series[N];
    EACH clamped[i] = most(least(x[i], splat(3.75f)), splat(-3.75f));
    EACH series[i] = clamped[i] * clamped[i];
    polynomial(series, {-4.668144e-7f, 2.6008678e-5f, -6.052148e-4f, 7.7720527e-3f, -6.238334e-2f, 0.39630303f});
    EACH x[i] *= clamped[i] * series[i] + 0.5f;
}

// In place. The row has room for whole vectors. ROUGH is for values that int8 is about to round far more coarsely.
template <bool ROUGH> void apply_gelu(float* row, Index width) {
    in_groups(ceil_div(width, LANES), GROUP {
        EACH x[i] = load(row + (first + i) * LANES);
        ROUGH ? rough_gelu(x) : gelu(x);
        EACH store(row + (first + i) * LANES, x[i]);
    });
}

// Part `index` of `total` things that are cut evenly into `parts`.
INLINE Range part(Index total, Index parts, Index index) {
    const Index first = share(total, parts, index);
    return {first, share(total, parts, index + 1) - first};
}

// Piece `index` of `total` things that are cut into pieces of `size`.
INLINE Range piece(Index total, Index size, Index index) { return {index * size, least(size, total - index * size)}; }

}  // namespace packed
