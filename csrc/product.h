// The matrix product of attention and of fp32 inference: out[r][lane] += sum over k of a[r][k] * b[k][lane].
//
// `a` is read one float at a time and broadcast, so it needs no particular layout. That is why the layers' weights are
// used where they lie, with no packed copy that could go stale: the tokens go in the lanes instead.
#pragma once

#include "threads.h"

constexpr int ROWS = REGISTERS == 32 ? 8 : 6;     // of the block of results held in registers,
constexpr int VECTORS = REGISTERS == 32 ? 3 : 2;  // and its width
constexpr int PANEL = VECTORS * LANES;
constexpr int LINE = 16;  // floats in a cache line

struct Scalars {
    const float* data;
    Index row, step;  // strides from one row to the next, and from one k to the next
};

// A matrix whose columns are the lanes, in panels of PANEL columns.
struct Panels {
    float* data;
    Index row, panel;  // strides

    static Panels row_major(float* data, Index stride) { return {data, stride, PANEL}; }
    static Panels packed(float* data, Index rows) { return {data, PANEL, rows * PANEL}; }
    Panels from_row(Index first) const { return {data + first * row, row, panel}; }
    float* at(Index first, Index vector) const {
        return data + first * row + vector / VECTORS * panel + vector % VECTORS * LANES;
    }
};

// Scattered rows that will be wanted soon. A few lines are requested at a time, during a product: a burst of requests
// would be dropped, or would stall as long as the reads themselves.
class Upcoming {
    struct Row {
        const float *at, *end;
    }* rows;
    Index count = 0;

public:
    Upcoming(Scratch& scratch, Index capacity) : rows(scratch.take<Row>(capacity)) {}

    void clear() { count = 0; }
    void add(const float* row, Index length) { rows[count++] = {row, row + length}; }

    template <int LINES = 8> INLINE void request() {
        for (int lines = 0; lines < LINES && count > 0; lines++) {
            Row& row = rows[count - 1];
            __builtin_prefetch(row.at, 0, 2);
            if (row.end - row.at > LINE) row.at += LINE;
            else count--;
        }
    }
};

#define EACH_SUM UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)

// Calls body<rows, vectors>(), with both as constants.
template <int R = ROWS, int V = VECTORS, class Body> INLINE void with_shape(Index rows, Index vectors, Body body) {
    if constexpr (R > 1) if (rows < R) return with_shape<R - 1, V>(rows, vectors, body);
    if constexpr (V > 1) if (vectors < V) return with_shape<R, V - 1>(rows, vectors, body);
    body.template operator()<R, V>();
}

// `next` is two rows of `a` that a later block will need.
template <int R, int V>
__attribute__((noinline)) void multiply_block(const Scalars& a, const float* b, Index b_row, Index depth, float* out,
                                              Index out_row, bool add, const float* const (&next)[2]) {
    Vec sums[R][V];
    EACH_SUM sums[r][v] = Vec{};
    const float *column = a.data, *next0 = next[0], *next1 = next[1];
    const Index a_row = a.row, a_step = a.step;
    // Unrolled any further, or by hand, this loop runs out of registers on AVX2.
    _Pragma("GCC unroll 2") for (Index k = 0; k < depth; k++, column += a_step, b += b_row) {
        __builtin_prefetch(next0 + k, 0, 2);
        std::swap(next0, next1);
        Vec lanes[V];
        UNROLL for (int v = 0; v < V; v++) lanes[v] = load(b + v * LANES);
        UNROLL for (int r = 0; r < R; r++) {
            Vec scalar = splat(column[r * a_row]);
            UNROLL for (int v = 0; v < V; v++) sums[r][v] += scalar * lanes[v];
        }
    }
    EACH_SUM {
        float* to = out + r * out_row + v * LANES;
        store(to, add ? sums[r][v] + load(to) : sums[r][v]);
    }
}

// Sets `out`, or adds to it. Weights come from far away, so each block of rows requests the block after it.
inline void multiply(Scalars a, Index rows, Index depth, Panels b, Index vectors, Panels out, bool add,
                     Upcoming& upcoming) {
    const Index panels = ceil_div(vectors, VECTORS);
    for (Index first = 0, count; first < rows; first += count) {
        const Index left = rows - first, last_wanted = least<Index>(2 * ROWS, left) - 1;
        count = left <= ROWS ? left : least<Index>(ROWS, (left + 1) / 2);  // two middling blocks beat one thin one
        const Scalars block{a.data + first * a.row, a.row, a.step};
        for (Index p = 0; p < panels; p++) {
            const float* const next[2] = {block.data + least(count + p, last_wanted) * a.row,
                                          block.data + least(count + p + panels, last_wanted) * a.row};
            upcoming.request();
            with_shape(count, vectors - p * VECTORS, [&]<int R, int V>() __attribute__((always_inline)) {
                multiply_block<R, V>(block, b.data + p * b.panel, b.row, depth,
                                     out.data + first * out.row + p * out.panel, out.row, add, next);
            });
        }
    }
}

// The same product for operands that lie anywhere: sums[r] = sum over k of scalar(r, k) times the V vectors at row(k).
template <int R, int V, class Scalar, class Row>
INLINE void sum_products(Vec (&sums)[R][V], Index depth, Scalar scalar, Row row) {
    EACH_SUM sums[r][v] = Vec{};
    for (Index k = 0; k < depth; k++) {
        Vec lanes[V];
        UNROLL for (int v = 0; v < V; v++) lanes[v] = load(row(k) + v * LANES);
        EACH_SUM sums[r][v] += splat(scalar(r, k)) * lanes[v];
    }
}

// Cuts a result evenly into blocks that fit the registers, and calls body<R, V>(first row, first vector) for each.
template <class Body> INLINE void each_block(Index rows, Index vectors, Body body) {
    auto each_part = [](int32_t total, int32_t most, auto visit) __attribute__((always_inline)) {
        const int32_t parts = (total + most - 1) / most, fewest = total / parts, longer = total % parts;
        for (int32_t part = 0, first = 0; part < parts; first += fewest + (part++ < longer))
            visit(first, fewest + (part < longer));
    };
    each_part(vectors, VECTORS, [&](Index vector, Index width) __attribute__((always_inline)) {
        each_part(rows, ROWS, [&](Index row, Index height) __attribute__((always_inline)) {
            with_shape(height, width, [&]<int R, int V>() { body.template operator()<R, V>(row, vector); });
        });
    });
}

// to[c][r] = row(r)[c]. Lanes of `to` past the last row, up to `writable`, become zero.
template <class Row> void transpose_rows(Row row, Index rows, Index columns, float* to, Index to_row, Index writable) {
    each_vector(columns, [&](Index c, Index n) __attribute__((always_inline)) {
        for (Index r = 0; r < rows; r += LANES) {
            Vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = r + i < rows ? load(row(r + i) + c, n) : Vec{};
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) if (i < n) store(to + (c + i) * to_row + r, square[i], writable - r);
        }
    });
}

inline void transpose_rows(const float* from, Index from_row, Index rows, Index columns, float* to, Index to_row,
                           Index writable) {
    transpose_rows([=](Index r) { return from + r * from_row; }, rows, columns, to, to_row, writable);
}
