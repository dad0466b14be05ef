// ViT's attention over all of an image's tokens, in fp32, without ever holding all the logits.
//
// A task is one head for a range of queries. Keys come a block at a time, and each query's softmax is rescaled when a
// block raises its largest logit (Milakov and Gimelshein 2018). As in attention.h, the queries are the lanes.
#pragma once

#include "rows.h"

namespace packed {

// Divides the results of `count` queries, in panels of (size, PANEL), by their totals, and writes them as rows.
inline void write_results(float* result, Index size, const float* total, Index count, Index head_size, Rows out) {
    for (Index first = 0; first < count; first += PANEL, result += size * PANEL) {
        const Index queries = least<Index>(PANEL, count - first);
        for (Index lane = 0; lane < queries; lane += LANES) {
            const Vec inverse = 1 / load(total + first + lane);
            for (Index c = 0; c < head_size; c++)
                store(result + c * PANEL + lane, load(result + c * PANEL + lane) * inverse);
        }
        transpose_rows(result, PANEL, head_size, queries, out[first], out.stride, head_size);
    }
}

struct GlobalAttention {
    static constexpr Index QUERIES = 240, KEYS = 64;  // at a time
    static_assert(QUERIES % PANEL == 0);

    const Index tokens, heads, head_size, size;  // `size` is the head's size in whole vectors
    float *queries, *keys, *values;              // (QUERIES / PANEL, size, PANEL), scaled; (KEYS, size) each
    float *weights;                              // (KEYS, PANEL)
    float *largest_logit, *total, *result;       // (QUERIES,) each; (QUERIES / PANEL, size, PANEL)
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
        write_results(result, size, total, own.count, head_size, out);
    }

    void read(Rows from, Index count, float factor, float* to) const {
        for (Index i = 0; i < count; i++)
            each_vector(head_size, [&](Index c, Index n) { store(to + i * size + c, load(from[i] + c, n) * factor); });
    }

    // Adds a block of `count` keys to the results of `n` queries.
    void attend(Index first, Index n, Index count, bool add) {
        ::multiply({keys, size, 1}, count, head_size, Panels::row_major(queries + first * size, PANEL),
                   ceil_div(n, LANES), Panels::row_major(weights, PANEL), false, upcoming);
        float* panel = result + first * size;
        for (Index lane = 0; lane < n; lane += LANES) {
            const Vec shrink = exponentiate(first + lane, lane, count);
            for (Index c = 0; add && c < head_size; c++)
                store(panel + c * PANEL + lane, load(panel + c * PANEL + lane) * shrink);
        }
        ::multiply({values, 1, size}, head_size, count, Panels::row_major(weights, PANEL), ceil_div(n, LANES),
                   Panels::row_major(panel, PANEL), add, upcoming);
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

// The same attention on its own, for a model whose weights are not packed.
struct GlobalAttentionJob {
    const float* qkv;  // (batch, tokens, 3, heads, head_size)
    Index batch, tokens, heads, head_size;
    float* out;  // (batch, tokens, heads, head_size)
};

struct GlobalAttentionWorker {
    const GlobalAttentionJob& job;
    GlobalAttention attention;

    GlobalAttentionWorker(const GlobalAttentionJob& job, Scratch& s)
        : job(job), attention(job.tokens, job.heads, job.head_size, s) {}

    void run(Index task) {
        const Index width = job.heads * job.head_size;
        attention.run(task, {const_cast<float*>(job.qkv), 3 * width}, {job.out, width});
    }
};

}  // namespace packed
