// How each precision stores activations and weights. Everything else is written once, for any of these formats.
//
// A layer's inputs are cut into chunks. In int8, each token has its own scale and zero point for each chunk, chosen at
// run time, and each output channel has its own weight scale for each chunk.
#pragma once

#include "../product.h"
#include "dot.h"

namespace packed {

constexpr Index CHUNK = 384;  // channels
constexpr Index GROUP_WORDS = 4;
static_assert(CHUNK % PANEL == 0 && CHUNK % 64 == 0);

// A chunk is padded with zeros to a multiple of this, so that it holds whole groups of words, or whole tiles.
#ifdef HAS_TILES
template <class F> constexpr Index PADDING = 64 / sizeof(typename F::Value);
#else
template <class F> constexpr Index PADDING = 16;
#endif

// Rows of floats.
struct Rows {
    float* data;
    Index stride;

    float* operator[](Index row) const { return data + row * stride; }
    Rows from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
};

// Calls write(offset, vector) for each vector of a chunk, including its padding.
template <class F, class Write> INLINE void each_padded_vector(const float* x, Index count, Write write) {
    each_vector(count, [&](Index c, Index n) __attribute__((always_inline)) { write(c, load(x + c, n)); });
    for (Index c = round_up(count, LANES); c < round_up(count, PADDING<F>); c += LANES) write(c, Vec{});
}

// Each format has:
//   Value    one stored channel
//   Sum      a vector of running sums
//   ROW      bytes from one token's chunk to the next token's: an odd number of cache lines, which spreads the sets
//   encode   stores `count` channels of up to ENCODED_AT_ONCE tokens
//   dot      the instruction
constexpr Index ENCODED_AT_ONCE = LANES;  // so that their scales are computed as one vector

struct Fp32 {
    using Value = float;
    using Sum = Vec;
    static constexpr Index ROW = 4 * CHUNK + 64;

    static void encode(Rows x, Index rows, Index count, char* to) {
        for (Index r = 0; r < rows; r++, to += ROW)
            each_padded_vector<Fp32>(x[r], count, [&](Index c, Vec v) { store((float*)to + c, v); });
    }

    static INLINE Sum dot(Sum sum, Bits a, Bits w) { return dot_floats(sum, (Vec)a, (Vec)w); }
};

#ifdef HAS_BF16
struct Bf16 {
    using Value = uint16_t;
    using Sum = Vec;
    static constexpr Index ROW = 2 * CHUNK + 64;

    static void encode(Rows x, Index rows, Index count, char* to) {
        for (Index r = 0; r < rows; r++, to += ROW)
            each_padded_vector<Bf16>(x[r], count, [&](Index c, Vec v) { store_bfloat16((uint16_t*)to + c, v); });
    }

    static INLINE Vec pair(Vec low, Vec high) { return pair_bfloat16(low, high); }
    static INLINE Sum dot(Sum sum, Bits a, Bits w) { return dot_bfloat16(sum, a, w); }
};
#endif

struct Int8 {
    using Value = int8_t;
    using Sum = Bits;
    static constexpr Index ROW = CHUNK + 64;
    static constexpr float ROUNDER = 12582912;  // adding it leaves the nearest whole number in the low bits

    // Stored after a token's bytes: its values are step * (byte - zero).
    struct Scale {
        float step, zero;
    };
    static INLINE Scale& scale(char* row) { return *reinterpret_cast<Scale*>(row + CHUNK); }

    // The range from the lowest to the highest value takes 254 steps. The last step lets the zero point be a whole
    // number, so that zero is exact. A chunk that is not finite gets a NaN step, which reaches all the token's outputs.
    static void encode(Rows x, Index rows, Index count, char* to) {
        Vec lows[LANES], highs[LANES], totals[LANES];
        for (Index r = 0; r < rows; r++) {
            Vec low[2] = {}, high[2] = {}, total[2] = {};
            auto include = [&](int i, Vec v) __attribute__((always_inline)) {
                low[i] = least(low[i], v), high[i] = most(high[i], v), total[i] += v;
            };
            Index c = 0;
            for (; c + 2 * LANES <= count; c += 2 * LANES)
                include(0, load(x[r] + c)), include(1, load(x[r] + c + LANES));
            for (; c < count; c += LANES) include(0, load(x[r] + c, count - c));
            lows[r] = -least(low[0], low[1]), highs[r] = most(high[0], high[1]), totals[r] = total[0] + total[1];
        }
        for (Index r = rows; r < LANES; r++) lows[r] = highs[r] = totals[r] = Vec{};
        const Vec below = largest_of_rows(lows), range = below + largest_of_rows(highs);
        const Vec inverse_step = range > 1e-30f ? 254 / range : Vec{};
        const Vec step = range * (1.0f / 254) + 0 * sum_rows(totals);
        const Vec steps_below = below * inverse_step, nearest = steps_below + ROUNDER - ROUNDER;
        const Vec zero = (nearest < steps_below ? nearest + 1 : nearest) + LOWEST_BYTE;
        for (Index r = 0; r < rows; r++, to += ROW) {
            scale(to) = {step[r], zero[r]};
            const Vec factor = splat(inverse_step[r]), offset = splat(ROUNDER + zero[r]);
            each_padded_vector<Int8>(x[r], count, [=](Index c, Vec v) {
                store_low_bytes(to + c, (Bits)(v * factor + offset));
            });
        }
    }

#ifndef SUMS_IN_16_BITS
    static INLINE Sum dot(Sum sum, Bits a, Bits w) { return dot_bytes(sum, a, w); }
#endif
};

enum Precision : Index { FP32, BF16, INT8 };

// Calls body(format). The caller has checked that this build has the precision.
template <class Body> INLINE auto with_format(Precision precision, Body body) {
#ifdef HAS_BF16
    if (precision == BF16) return body(Bf16{});
#endif
    return precision == INT8 ? body(Int8{}) : body(Fp32{});
}

// One chunk of PANEL output channels. The weights follow it, as (words, PANEL) words.
struct PanelHeader {
    float bias[PANEL];              // zero after the first chunk
    float step[PANEL], sum[PANEL];  // int8: each channel's scale, and the sum of its bytes
};

// A linear layer, packed as (chunks, panels).
struct Layer {
    char* data;
    Index outputs, inputs;
    Precision precision;

    Index chunks() const { return ceil_div(inputs, CHUNK); }
    Index panels() const { return ceil_div(outputs, PANEL); }
    Index channels(Index chunk) const { return least(CHUNK, inputs - chunk * CHUNK); }

    template <class F> Index words(Index chunk) const {
        return round_up(channels(chunk), PADDING<F>) * sizeof(typename F::Value) / 4;
    }
    template <class F> Index panel_bytes(Index chunk) const {
        return sizeof(PanelHeader) + words<F>(chunk) * 4 * PANEL;
    }
    template <class F> Index offset(Index chunk, Index panel) const {
        return chunk * panels() * panel_bytes<F>(0) + panel * panel_bytes<F>(chunk);
    }
    Index bytes() const {
        return with_format(precision, [&]<class F>(F) { return offset<F>(chunks() - 1, panels()); });
    }
};

// A layer's input in the layer's format, as (chunks, rows) of ROW bytes.
struct Operand {
    char* data;
    Index rows;

    static Index bytes(const Layer& layer, Index rows) {
#ifdef HAS_TILES
        rows += rows ? 15 : 0;  // the last tile is loaded whole
#endif
        return layer.chunks() * rows * with_format(layer.precision, []<class F>(F) { return F::ROW; });
    }
    template <class F> char* at(Index chunk, Index row) const { return data + (chunk * rows + row) * F::ROW; }
};

}  // namespace packed
