// Window attention's backward pass. It recomputes the probabilities, and with them the output, so neither is kept.
//
// Gradients that all windows share are summed within each run of windows, then over the runs by the caller. The order
// is fixed, whichever thread takes which task.
#pragma once

#include "attention.h"

struct AttentionBackwardJob {
    AttentionJob forward;  // its `out` may be `grad`
    const float* grad;
    float* grad_qkv;
    float *grad_pad, *grad_table, *grad_scale;  // zeroed, each with a leading axis of runs
};

struct AttentionBackwardWorker : AttentionWorker {
    const AttentionBackwardJob backward;
    const Index lanes;                  // `count` in whole vectors
    float *q, *k, *v;                   // (count, size); q is scaled, and in V2 q and k have unit length before that
    float *grad_out, *grad_k, *grad_v;  // (count, size)
    float *grad_logits, *grad_bias;     // like `weights`; (count, lanes)
    float* result;                      // (QUERIES, size)
    Index run_index = 0;

    AttentionBackwardWorker(const AttentionBackwardJob& job, Scratch& s)
        : AttentionWorker(job.forward, s), backward(job), lanes(round_up(count, LANES)), q(s.take(count * size)),
          k(s.take(count * size)), v(s.take(count * size)), grad_out(s.take(count * size)),
          grad_k(s.take(count * size)), grad_v(s.take(count * size)), grad_logits(s.take(count * QUERIES)),
          grad_bias(s.take(count * lanes)), result(s.take(QUERIES * size)) {}

    void run(Index task) {
        use_head(task % job.heads);
        run_index = task / job.heads;
        memset(grad_bias, 0, count * lanes * sizeof(float));
        for (Index w = first_window(run_index), end = first_window(run_index + 1); w < end; w++) {
            if (w + 1 < end) expect(w + 1, backward.grad_qkv);
            locate(w);
            read_window();
            for (Index first = 0; first < count; first += QUERIES)
                through_queries(first, least(QUERIES, count - first));
            for (Index i = 0; i < count; i++) {
                if (job.scale) through_length(grad_k + i * size, k + i * size, 1);
                write_row(grad_k + i * size, (job.scale ? k_inverse[i] : 1) / LOG2_E, i, 1);
                write_row(grad_v + i * size, 1, i, 2);
            }
        }
        float* grad_table = backward.grad_table + run_index * window.table_rows() * job.heads + head;
        for (Index key = 0; key < count; key++) {
            const Index key_y = key / window.width, key_x = key % window.width;
            const Index start = window.table_rows() / 2 - key_y * window.table_width() - key_x;
            for (Index y = 0, query = 0; y < window.height; y++)
                for (Index x = 0; x < window.width; x++, query++)
                    grad_table[(start + y * window.table_width() + x) * job.heads] += grad_bias[key * lanes + query];
        }
    }

    void read_window() {
        find_tokens();
        const float factor = query_factor() * LOG2_E;
        for (Index i = 0; i < count; i++) {
            const float* from = source[i];
            const float* grad = backward.grad + most<Index>(token[i], 0) * channels + head * job.size;
            const float q_factor = job.scale ? factor * q_inverse[i] : factor, k_factor = job.scale ? k_inverse[i] : 1;
            each_vector(job.size, [&](Index c, Index n) __attribute__((always_inline)) {
                store(q + i * size + c, load(from + c, n) * q_factor);
                store(k + i * size + c, load(from + channels + c, n) * k_factor);
                store(v + i * size + c, load(value[i] + c));
                store(grad_out + i * size + c, token[i] < 0 ? Vec{} : load(grad + c, n));
            });
        }
    }

    void through_queries(Index first, Index n) {
        attend(first, n);
        transpose_rows(grad_out + first * size, size, n, size, columns, QUERIES, QUERIES);
        multiply({v, size, 1}, count, job.size, Panels::row_major(columns, QUERIES), ceil_div(n, LANES),
                 Panels::row_major(grad_logits, QUERIES), false, upcoming);
        for (Index lane = 0; lane < n; lane += LANES) through_softmax(first + lane, lane);
        mix_queries(weights, grad_out + first * size, n, grad_v, first > 0);
        mix_queries(grad_logits, q + first * size, n, grad_k, first > 0);
        multiply({grad_logits, 1, QUERIES}, n, count, Panels::row_major(k, size), size / LANES,
                 Panels::row_major(result, size), false, upcoming);
        const float factor = query_factor();
        float grad_scale = 0;
        for (Index i = 0; i < n; i++) {
            if (job.scale) grad_scale += through_length(result + i * size, q + (first + i) * size, factor * LOG2_E);
            write_row(result + i * size, job.scale ? factor * q_inverse[first + i] : factor, first + i, 0);
        }
        backward.grad_scale[run_index * job.heads + head] += grad_scale;
    }

    INLINE void through_softmax(Index query, Index lane) {
        const Vec inverse = load(inverse_total + lane);
        Vec expected{};
        for (Index at = lane; at < count * QUERIES; at += QUERIES) {
            Vec probability = load(weights + at) * inverse;
            store(weights + at, probability);
            expected += probability * load(grad_logits + at);
        }
        for (Index key = 0; key < count; key++) {
            float *pair = grad_logits + key * QUERIES + lane, *total = grad_bias + key * lanes + query;
            Vec grad = load(weights + key * QUERIES + lane) * (load(pair) - expected);
            store(pair, grad);
            store(total, load(total) + grad);
        }
    }

    // out[key] (+)= sum over queries of pairs[key][query] * rows[query]
    void mix_queries(const float* pairs, float* rows, Index n, float* out, bool add) {
        multiply({pairs, QUERIES, 1}, count, n, Panels::row_major(rows, size), size / LANES,
                 Panels::row_major(out, size), add, upcoming);
    }

    // Takes out of `grad` its part along `row`, whose length is `length`, and returns the size of that part.
    INLINE float through_length(float* grad, const float* row, float length) const {
        const float inverse = length ? 1 / length : 0;
        Vec products{};
        for (Index c = 0; c < size; c += LANES) products += load(grad + c) * load(row + c);
        const float along = sum(products) * inverse;
        for (Index c = 0; c < size; c += LANES) store(grad + c, load(grad + c) - load(row + c) * (along * inverse));
        return along;
    }

    INLINE void write_row(const float* from, float factor, Index i, Index which) const {
        const bool padding = token[i] < 0;
        float* to = padding ? backward.grad_pad : backward.grad_qkv;
        to += (3 * (padding ? run_index : token[i]) + which) * channels + head * job.size;
        each_vector(job.size, [&](Index c, Index n) {
            store(to + c, padding ? load(to + c, n) + load(from + c) * factor : load(from + c) * factor, n);
        });
    }
};
