// ViT's attention over all of an image's tokens, in fp32, without ever holding all the logits.
//
// A task is one head for a range of queries. Keys come a block at a time, and each query's softmax is rescaled when a
// block raises its largest logit (Milakov and Gimelshein 2018). As in attention.h, the queries are the lanes.
#pragma once

#include "rows.h"

namespace packed {

struct GlobalAttention {
    static constexpr Index QUERIES = 240, KEYS = 64;  // at a time
    static_assert(QUERIES % PANEL == 0);

    const Index tokens, heads, head_size, size;  // `size` is the head's size in whole vectors
    float *queries, *keys, *values;              // (QUERIES / PANEL, size, PANEL), scaled; (KEYS, size) each
    float *weights;                              // (KEYS, PANEL)
    float *largest_logit, *total, *result;       // (QUERIES,) each; (QUERIES, size)
    Upcoming upcoming;

    GlobalAttention(Index tokens, Index heads, Index head_size, Scratch& s)
        : tokens(tokens), heads(heads), head_size(head_size), size(round_up(head_size, LANES)),
          queries(s.take(QUERIES * size)), keys(s.take(KEYS * size)), values(s.take(KEYS * size)),
          weights(s.take(KEYS * PANEL)), largest_logit(s.take(QUERIES)), total(s.take(QUERIES)),
          result(s.take(QUERIES * size)), upcoming(s, 2 * KEYS) {}

    Index ranges() const { return ceil_div(tokens, QUERIES); }
    Index tasks(Index batch) const { return batch * heads * ranges(); }

    void run(Index task, Rows qkv, Rows out) {
        const Index image = task / (heads * ranges()), column = task / ranges() % heads * head_size;
        const Index width = heads * head_size, blocks = ceil_div(tokens, KEYS);
        const Range own = piece(tokens, QUERIES, task % ranges());
        qkv = qkv.from(image * tokens, column), out = out.from(image * tokens + own.first, column);
        for (Index first = 0; first < own.count; first += PANEL)
            transpose_rows(qkv[own.first + first], qkv.stride, least<Index>(PANEL, own.count - first), head_size,
                           queries + first * size, PANEL, PANEL);
        for (Index i = 0; i < QUERIES; i++) largest_logit[i] = -__builtin_inff(), total[i] = 0;

        for (Index block = 0; block < blocks; block++) {
            const Range some = part(tokens, blocks, block), next = part(tokens, blocks, least(block + 1, blocks - 1));
            read(qkv.from(some.first, width), some.count, LOG2_E / __builtin_sqrtf(head_size), keys);
            read(qkv.from(some.first, 2 * width), some.count, 1, values);
            upcoming.clear();
            for (Index i = next.first; i < next.first + next.count; i++)
                upcoming.add(qkv[i] + width, head_size), upcoming.add(qkv[i] + 2 * width, head_size);
            for (Index first = 0; first < own.count; first += PANEL)
                attend(first, least<Index>(PANEL, own.count - first), some.count, block > 0);
        }
        for (Index i = 0; i < own.count; i++)
            each_vector(head_size, [&](Index c, Index n) {
                store(out[i] + c, load(result + i * size + c) / total[i], n);
            });
    }

    void read(Rows from, Index count, float factor, float* to) const {
        for (Index i = 0; i < count; i++)
            each_vector(head_size, [&](Index c, Index n) { store(to + i * size + c, load(from[i] + c, n) * factor); });
    }

    // Adds a block of `count` keys to the results of `n` queries.
    void attend(Index first, Index n, Index count, bool add) {
        ::multiply({keys, size, 1}, count, head_size, Panels::row_major(queries + first * size, PANEL),
                   ceil_div(n, LANES), Panels::row_major(weights, PANEL), false, upcoming);
        float shrink[PANEL];
        for (Index lane = 0; lane < n; lane += LANES) store(shrink + lane, exponentiate(first + lane, lane, count));
        for (Index i = 0; add && i < n; i++) {
            float* row = result + (first + i) * size;
            for (Index c = 0; c < size; c += LANES) store(row + c, load(row + c) * shrink[i]);
        }
        ::multiply({weights, 1, PANEL}, n, count, Panels::row_major(values, size), size / LANES,
                   Panels::row_major(result + first * size, size), add, upcoming);
    }

    // Turns logits into weights, and returns the factor by which the earlier blocks' weights shrink.
    INLINE Vec exponentiate(Index query, Index lane, Index count) {
        float* column = weights + lane;
        const Vec before = load(largest_logit + query);
        Vec tops[SEVERAL] = {before, before, before, before}, added{};
        in_groups(count, GROUP { EACH tops[i] = most(tops[i], load(column + (first + i) * PANEL)); });
        const Vec top = most(most(tops[0], tops[1]), most(tops[2], tops[3]));
        in_groups(count, GROUP {
            EACH x[i] = load(column + (first + i) * PANEL) - top;
            exp2_or_zero(x);
            EACH store(column + (first + i) * PANEL, x[i]), added += x[i];
        });
        Vec shrink[1] = {before - top};
        exp2_or_zero(shrink);
        store(largest_logit + query, top);
        store(total + query, load(total + query) * shrink[0] + added);
        return shrink[0];
    }
};

}  // namespace packed
