// Reads a block of a matrix where it lies, and lays it out in words for the product, in cache.
//
// A bfloat16 word pairs places k and k + LANES of the axis that is summed over. Any pairing would do that both operands
// share, and this one takes the same two instructions whichever way that axis runs in memory.
#pragma once

#include "../map.h"
#include "../norm.h"
#include "../packed/rows.h"

namespace training {

using packed::CHUNK, packed::Range, packed::Rows;

template <class F> constexpr Index PER_WORD = 4 / sizeof(typename F::Value);

// A map as it enters a product: after the norm or GELU, if any, and times drop path's factors.
struct Operand {
    Map map;
    Norm norm;  // only if `sums_tokens` is not set
    Index gelu;
    Index sums_tokens;  // the product sums over the map's tokens, instead of its channels
};

// Some channels of one token as floats: where they lie, or else in `room`.
template <class F> INLINE const float* floats_of(const Map& map, Index token, Range channels, float* room) {
#ifdef HAS_BF16
    if (PER_WORD<F> > 1 && map.is_bf16) {
        const uint16_t* from = map.at<uint16_t>(token, channels.first);
        each_vector(channels.count, [&](Index c, Index n) { store(room + c, load_bfloat16(from + c, n)); });
        return room;
    }
#endif
    return map.at(token, channels.first);
}

template <class F> class Reader {
    static constexpr Index STRIDE = CHUNK + LINE;
    const Operand operand;
    float *rooms, *zeros;
    Moments* known;  // of the tokens from `first_known` on
    Index first_known = 0;

public:
    Reader(const Operand& operand, Index most_tokens, Scratch& s)
        : operand(operand), rooms(s.take(PER_WORD<F> * LANES * STRIDE)), zeros(s.take(CHUNK)),
          known(s.take<Moments>(operand.norm.weight ? most_tokens : 0)) {
        if (s.memory) memset(zeros, 0, CHUNK * sizeof(float));
    }

    // Starts a block of tokens. A token's moments are found when its first channels are read.
    void start_at(Index token) { first_known = token; }

    // Queues the memory behind a block.
    void expect(Upcoming& upcoming, Range outer, Range depth) const {
        operand.sums_tokens ? queue(upcoming, operand.map, depth, outer) : queue(upcoming, operand.map, outer, depth);
    }

    static void queue(Upcoming& upcoming, const Map& map, Range tokens, Range channels) {
        for (Index t = tokens.first + tokens.count - 1; t >= tokens.first; t--)
            upcoming.add(map.at(t, channels.first), channels.count * map.value_bytes() / 4);
    }

    // Lays out a block, padded with zeros to whole vectors. `to(i, v)` is the place of vector v of row i. A row is one
    // word of each of `outer` if OUTER_IN_LANES, and otherwise all the words of one of them.
    // If the product sums over tokens, each channel's sum over them is added to `totals`, unless that is null.
    template <bool OUTER_IN_LANES, class To> void lay_out(Range outer, Range depth, To to, float* totals = nullptr) {
        if (operand.sums_tokens) lay_out_rows<true, !OUTER_IN_LANES>(depth, outer, to, totals);
        else lay_out_rows<false, OUTER_IN_LANES>(outer, depth, to, nullptr);
    }

private:
    template <bool PAIRS_TOKENS, bool TRANSPOSE, class To>
    __attribute__((noinline)) void lay_out_rows(Range tokens, Range channels, const To to, float* totals) {
        constexpr Index LONG = PER_WORD<F> * LANES;  // a square of words is this long along the axis that is paired
        constexpr Index HEIGHT = PAIRS_TOKENS ? LONG : LANES, WIDTH = PAIRS_TOKENS ? LANES : LONG;
        for (Index group = 0; group * HEIGHT < tokens.count; group++) {
            const float* rows[HEIGHT];
            for (Index i = 0, t = group * HEIGHT; i < HEIGHT; i++, t++)
                rows[i] = t < tokens.count ? read(tokens.first + t, channels, rooms + i * STRIDE) : zeros;
            auto move_square = [&](Index c, auto values) __attribute__((always_inline)) {
                Vec square[LANES], total{};
                UNROLL for (int i = 0; i < LANES; i++) {
                    total += square[i] = values(rows[i], c);
                    if constexpr (PER_WORD<F> > 1) {
                        const Vec high = values(rows[i + HEIGHT - LANES], c + WIDTH - LANES);
                        square[i] = F::pair(square[i], high), total += high;
                    }
                }
                if (PAIRS_TOKENS && TRANSPOSE && totals) store(totals + c, load(totals + c) + total);
                if (TRANSPOSE) transpose(square);
                const Index v = c / WIDTH;
                UNROLL for (int i = 0; i < LANES; i++)
                    store(TRANSPOSE ? to(v * LANES + i, group) : to(group * LANES + i, v), square[i]);
            };
            const Index count = channels.count, whole = count - count % WIDTH;
            for (Index c = 0; c < whole; c += WIDTH)
                move_square(c, [](const float* row, Index at) { return load(row + at); });
            if (whole < count)
                move_square(whole, [=](const float* row, Index at) { return load_end(row + at, count - at); });
        }
    }

    static __attribute__((noinline)) Vec load_end(const float* from, Index count) { return load(from, count); }

    INLINE const float* read(Index token, Range channels, float* room) {
        const Map& map = operand.map;
        const float* x = floats_of<F>(map, token, channels, room);
        auto change = [&](auto changed) __attribute__((always_inline)) {
            each_vector(channels.count, [&](Index c, Index n) { store(room + c, changed(load(x + c, n), c, n)); });
            x = room;
        };
        if (operand.norm.weight) {
            if (channels.first == 0) known[token - first_known] = moments(map.at(token), map.width, operand.norm.eps);
            const Moments m = known[token - first_known];
            const float *weight = operand.norm.weight + channels.first, *bias = operand.norm.bias + channels.first;
            change([=](Vec v, Index c, Index n) {
                return (v - m.mean) * m.inverse_deviation * load(weight + c, n) + load(bias + c, n);
            });
        }
        if (operand.gelu) x = with_gelu(x, channels.count, room);
        if (map.factors) change([factor = map.factor(token)](Vec v, Index, Index) { return v * factor; });
        return x;
    }

    static __attribute__((noinline)) const float* with_gelu(const float* from, Index count, float* to) {
        in_groups(ceil_div(count, LANES), GROUP {
            EACH x[i] = load(from + (first + i) * LANES, count - (first + i) * LANES);
            gelu(x);
            EACH store(to + (first + i) * LANES, x[i]);
        });
        return to;
    }
};

}  // namespace training
