// Global attention with both of its products in int8, for images with so many tokens that it is most of the work.
//
// Tasks, blocks of keys and lanes are as in global_attention.h. What is rounded, and how:
//   queries  a scale for each
//   keys     a scale for each, once their mean is taken off, which the softmax ignores (Zhang et al. 2024)
//   weights  a scale for each query and block, so one dominant key rounds only its own block's weights to zero
//   values   a scale for each channel and block
#pragma once

#include "global_attention.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_BYTE_ATTENTION

namespace packed {

struct ByteAttention {
    static constexpr Index FEWEST_TOKENS = 256;       // with fewer, attention is too small a share to be worth it
    static constexpr Index QUERIES = 480, KEYS = 96;  // at a time
    static constexpr int R = REGISTERS == 32 ? 8 : 4, V = VECTORS;  // the block of sums that is held in registers
    static_assert(QUERIES % PANEL == 0 && KEYS % LANES == 0 && LANES % R == 0);

    const Index tokens, heads, head_size, size;  // `size` is the head's size in whole vectors
    float *mean_key, *transposed;                // (size,); (size, PANEL)
    Bits* queries;                               // (QUERIES / PANEL, size / 4, V)
    Bits* query_offset;                          // (QUERIES / LANES,): cancels the keys' zero point
    float* query_step;                           // (QUERIES,), with the logits' factor
    char* keys;                                  // (KEYS, size)
    Bits* values;                                // (KEYS / 4, size / LANES): a word is four keys' values of one channel
    float *key_step, *value_step;                // (KEYS,); (size,)
    float* logits;                               // (KEYS, PANEL), before the queries' steps
    Bits* weights;                               // (KEYS / 4, V)
    float *largest_logit, *total, *result;       // (QUERIES,) each; (QUERIES / PANEL, size, PANEL)
    Upcoming upcoming;

    ByteAttention(Index tokens, Index heads, Index head_size, Scratch& s)
        : tokens(tokens), heads(heads), head_size(head_size), size(round_up(head_size, LANES)), mean_key(s.take(size)),
          transposed(s.take(size * PANEL)), queries(s.take<Bits>(QUERIES * size / 4 / LANES)),
          query_offset(s.take<Bits>(QUERIES / LANES)), query_step(s.take(QUERIES)), keys(s.take_bytes(KEYS * size)),
          values(s.take<Bits>(KEYS / 4 * size / LANES)), key_step(s.take(KEYS)), value_step(s.take(size)),
          logits(s.take(KEYS * PANEL)), weights(s.take<Bits>(KEYS / 4 * V)), largest_logit(s.take(QUERIES)),
          total(s.take(QUERIES)), result(s.take(QUERIES * size)), upcoming(s, 2 * KEYS) {}

    Index ranges() const { return ceil_div(tokens, QUERIES); }
    Index tasks(Index batch) const { return batch * heads * ranges(); }

    void run(Index task, Rows qkv, Rows out) {
        const Index image = task / (heads * ranges()), column = task / ranges() % heads * head_size;
        const Index width = heads * head_size;
        const Range panels = part(ceil_div(tokens, PANEL), ranges(), task % ranges());
        const Range own{panels.first * PANEL, least(panels.count * PANEL, tokens - panels.first * PANEL)};
        qkv = qkv.from(image * tokens, column), out = out.from(image * tokens + own.first, column);
        for (Index first = 0; first < own.count; first += PANEL)
            encode_queries(qkv.from(own.first + first), least<Index>(PANEL, own.count - first), first);
        for (Index i = 0; i < QUERIES; i++) largest_logit[i] = -__builtin_inff(), total[i] = 0;
        memset(result, 0, panels.count * PANEL * size * sizeof(float));
        average_keys(qkv.from(0, width));

        for (Index key = 0; key < tokens; key += KEYS) {
            const Index count = least(KEYS, tokens - key);
            encode_keys(qkv.from(key, width), count);
            encode_values(qkv.from(key, 2 * width), count);
            upcoming.clear();
            for (Index i = key + count; i < least(key + count + KEYS, tokens); i++)
                upcoming.add(qkv[i] + width, head_size), upcoming.add(qkv[i] + 2 * width, head_size);
            for (Index first = 0; first < own.count; first += PANEL) attend(first, count);
        }
        write_results(result, size, total, own.count, head_size, out);
    }

    static INLINE Vec magnitude(Vec x) { return most(x, -x); }
    static INLINE Vec step_for(Vec largest_magnitude) { return most(splat(1e-30f), largest_magnitude * (1.0f / 127)); }

    // Each lane's word, from four vectors that have had ROUNDER added.
    static INLINE Bits join_bytes(const Vec (&x)[4]) {
        const Unsigned low = ((Unsigned)x[0] & 0xff) | ((Unsigned)x[1] << 8 & 0xff00);
        return (Bits)(low | ((Unsigned)x[2] << 16 & 0xff0000) | (Unsigned)x[3] << 24);
    }

    // Rounds `count` rows of one vector, each lane at its own step, and calls put(index, word) for each four rows.
    template <class Row, class Put> static INLINE Vec round_lanes(Index count, Index padded, Row row, Put put) {
        Vec top{}, not_finite{};
        for (Index i = 0; i < count; i++) top = most(top, magnitude(row(i))), not_finite += 0 * row(i);
        const Vec step = step_for(top), inverse = 1 / step;
        for (Index first = 0; first < padded; first += 4) {
            Vec x[4];
            UNROLL for (int i = 0; i < 4; i++)
                x[i] = (first + i < count ? row(first + i) : Vec{}) * inverse + Int8::ROUNDER;
            put(first / 4, join_bytes(x));
        }
        return step + not_finite;
    }

    void encode_queries(Rows from, Index count, Index first) {
        memset(transposed, 0, size * PANEL * sizeof(float));
        transpose_rows(from[0], from.stride, count, head_size, transposed, PANEL, PANEL);
        for (Index v = 0; v < V; v++) {
            Bits offset{};
            const Vec step = round_lanes(
                head_size, size, [&](Index c) { return load(transposed + c * PANEL + v * LANES); },
                [&](Index word, Bits bytes) {
                    queries[(first / PANEL * size / 4 + word) * V + v] = bytes;
                    offset = dot_bytes(offset, int32_t(0x80808080) + Bits{}, bytes);
                });
            query_offset[first / LANES + v] = -offset;
            store(query_step + first + v * LANES, step * (LOG2_E / __builtin_sqrtf(head_size)));
        }
    }

    // One key that is not finite makes them all so, and with them the results.
    void average_keys(Rows from) {
        memset(mean_key, 0, size * sizeof(float));
        for (Index i = 0; i < tokens; i++)
            each_vector(head_size, [&](Index c, Index n) {
                __builtin_prefetch(from[least(i + 16, tokens - 1)] + c);
                store(mean_key + c, load(mean_key + c) + load(from[i] + c, n) * (1.0f / tokens));
            });
    }

    // The last key is repeated up to a whole vector of them, which changes no query's largest logit.
    void encode_keys(Rows from, Index count) {
        for (Index first = 0; first < count; first += LANES) {
            auto centred = [&](Index i, Index c, Index n) __attribute__((always_inline)) {
                return load(from[least(first + i, count - 1)] + c, n) - load(mean_key + c);
            };
            Vec tops[LANES], not_finite{};
            for (Index i = 0; i < LANES; i++) {
                tops[i] = Vec{};
                each_vector(head_size, [&](Index c, Index n) { tops[i] = most(tops[i], magnitude(centred(i, c, n))); });
            }
            for (Index c = 0; c < size; c += LANES) not_finite += 0 * load(mean_key + c);
            const Vec step = step_for(largest_of_rows(tops)), inverse = 1 / step;
            store(key_step + first, step + sum(not_finite));
            for (Index i = 0; i < LANES; i++)
                each_vector(head_size, [&](Index c, Index n) {
                    const Vec rounded = centred(i, c, n) * inverse[i] + (Int8::ROUNDER + 128);
                    store_low_bytes(keys + (first + i) * size + c, (Bits)rounded);
                });
        }
    }

    void encode_values(Rows from, Index count) {
        each_vector(head_size, [&](Index c, Index n) {
            store(value_step + c, round_lanes(
                count, count, [&](Index i) { return load(from[i] + c, n); },
                [&](Index word, Bits bytes) { values[(word * size + c) / LANES] = bytes; }));
        });
    }

    // Adds a block of `count` keys to the results of one panel of queries.
    void attend(Index first, Index count) {
        Vec tops[V], shrink[V], gain[V];
        find_logits(first, count, tops);
        for (Index i = count * PANEL; i < round_up(count, 4) * PANEL; i++) logits[i] = -__builtin_inff();
        for (int v = 0; v < V; v++) {
            float *largest_so_far = largest_logit + first + v * LANES, *total_so_far = total + first + v * LANES;
            const Vec step = load(query_step + first + v * LANES), own = tops[v] * step;
            const Vec added = find_weights(v, ceil_div(count, 4), step, tops[v]);
            const Vec before = load(largest_so_far), top = most(before, own);
            Vec factors[2] = {before - top, own - top};
            exp2_or_zero(factors);
            shrink[v] = factors[0], gain[v] = factors[1];
            store(largest_so_far, top);
            store(total_so_far, load(total_so_far) * shrink[v] + added * gain[v]);
        }
        add_values(result + first * size, ceil_div(count, 4), shrink, gain);
    }

    __attribute__((noinline)) void find_logits(Index first, Index count, Vec (&tops)[V]) {
        const Index words = size / 4;
        const Bits* panel = queries + first / PANEL * words * V;
        for (int v = 0; v < V; v++) tops[v] = splat(-__builtin_inff());
        for (Index key = 0; key < count; key += R) {
            upcoming.request();
            Bits sums[R][V];
            EACH_SUM sums[r][v] = query_offset[first / LANES + v];
            const char* some = keys + key * size;
            for (Index word = 0; word < words; word++, some += 4)
                EACH_SUM sums[r][v] = dot_bytes(sums[r][v], broadcast_word(some + r * size), panel[word * V + v]);
            EACH_SUM {
                const Vec logit = __builtin_convertvector(sums[r][v], Vec) * key_step[key + r];
                store(logits + (key + r) * PANEL + v * LANES, logit);
                tops[v] = most(tops[v], logit);
            }
        }
    }

    // The block's largest logit gets a weight of 255. Returns the sum of the rounded weights.
    Vec find_weights(int v, Index words, Vec step, Vec top) {
        constexpr int N = 4;
        constexpr float EXPONENT = 12582912.0f + 127;  // as in exp2_normal
        Bits added{};
        for (Index word = 0; word < words; word++) {
            Vec x[N], shifted[N];
            EACH x[i] = most((load(logits + (4 * word + i) * PANEL + v * LANES) - top) * step, splat(-10));
            EACH shifted[i] = x[i] + EXPONENT;
            EACH x[i] -= shifted[i] - EXPONENT;
            polynomial(x, {60.80f, 179.38f, 255.11f});  // 255 times 2^x, within 0.2%
            EACH x[i] = x[i] * (Vec)((Unsigned)shifted[i] << 23) + Int8::ROUNDER;
            weights[word * V + v] = join_bytes(x);
            added = dot_bytes(added, weights[word * V + v], 0x01010101 + Bits{});
        }
        return __builtin_convertvector(added, Vec);
    }

    __attribute__((noinline)) void add_values(float* panel, Index words, const Vec (&shrink)[V], const Vec (&gain)[V]) {
        for (Index c = 0; c < head_size; c += R) {
            Bits sums[R][V];
            EACH_SUM sums[r][v] = Bits{};
            const char* some = reinterpret_cast<const char*>(values) + 4 * c;
            for (Index word = 0; word < words; word++, some += 4 * size)
                EACH_SUM sums[r][v] = dot_bytes(sums[r][v], weights[word * V + v], broadcast_word(some + 4 * r));
            EACH_SUM {
                float* to = panel + (c + r) * PANEL + v * LANES;
                const Vec added = __builtin_convertvector(sums[r][v], Vec) * value_step[c + r];
                store(to, load(to) * shrink[v] + added * gain[v]);
            }
        }
    }
};

}  // namespace packed
#endif
