// Shifted-window attention on tokens that stay in place.
//
// A task is one head over a run of windows. Logits are held as (key, query) with the queries in the lanes, so the
// softmax needs no sum across lanes, and in units of log 2, so its exponential needs no scaling.
#pragma once

#include "product.h"
#include "threads.h"

struct AttentionJob {
    const float* qkv;                  // (batch, height, width, 3, heads, size)
    const float *pad, *table, *scale;  // (3, heads, size); ((2 window - 1)^2, heads); (heads,); each may be null
    Index batch, height, width, heads, size;
    Index window, down, right;  // and the shift along each axis
    Index runs;                 // that the windows are shared among
    float* out;                 // (batch, height, width, heads, size)
};

constexpr float MASK = -100 * LOG2_E;
constexpr Index QUERIES = (64 + PANEL - 1) / PANEL * PANEL;  // worked on at a time

struct AttentionWorker {
    const AttentionJob job;
    const Index count, lanes, size, channels;  // tokens in a window; that, and the head's size, in whole vectors
    Index head = -1;
    bool masked = false;

    Index* token;         // where each of the window's tokens lies in the map; -1 for padding
    int32_t* position;    // a pair's row in the table is the difference of these, plus the centre
    float* region;        // tokens attend to each other where this is equal
    float *q, *k, *v;     // (count, size); q is scaled, and in V2 q and k have unit length before that
    float *q_inverse, *k_inverse;  // V2: one over each length
    float *offsets, *bias;         // this head's table; (count, lanes)
    float *columns, *weights;      // (size, QUERIES); (count, QUERIES)
    float *inverse_total, *result;  // (QUERIES,); (QUERIES, size)
    Upcoming upcoming;

    AttentionWorker(const AttentionJob& job, Scratch& s)
        : job(job), count(job.window * job.window), lanes(round_up(count, LANES)), size(round_up(job.size, LANES)),
          channels(job.heads * job.size), token(s.take<Index>(count)), position(s.take<int32_t>(count)),
          region(s.take(lanes)), q(s.take(count * size)), k(s.take(count * size)), v(s.take(count * size)),
          q_inverse(s.take(count)), k_inverse(s.take(count)), offsets(s.take(table_rows() + LANES)),
          bias(s.take(count * lanes + LANES)), columns(s.take(size * QUERIES)), weights(s.take(count * QUERIES)),
          inverse_total(s.take(QUERIES)), result(s.take(QUERIES * size)),
          upcoming(s, 7 * count) {}

    Index table_rows() const { return (2 * job.window - 1) * (2 * job.window - 1); }
    Index windows_down() const { return ceil_div(job.height, job.window); }
    Index windows_across() const { return ceil_div(job.width, job.window); }
    Index first_window(Index run) const { return share(job.batch * windows_down() * windows_across(), job.runs, run); }
    float query_factor() const { return job.scale ? job.scale[head] : 1 / __builtin_sqrtf(job.size); }

    void run(Index task) {
        use_head(task % job.heads);
        for (Index w = first_window(task / job.heads), end = first_window(task / job.heads + 1); w < end; w++) {
            if (w + 1 < end) expect(w + 1);
            locate(w);
            attend_window();
        }
    }

    // The current head of the window that was last located.
    void attend_window() {
        read_window();
        for (Index first = 0; first < count; first += QUERIES) attend(first, least(QUERIES, count - first));
    }

    void use_head(Index wanted) {
        if (head == wanted) return;
        head = wanted;
        const Index side = 2 * job.window - 1, centre = table_rows() / 2;
        for (Index y = 0, i = 0; y < job.window; y++)
            for (Index x = 0; x < job.window; x++) position[i++] = y * side + x;
        for (Index i = 0; i < table_rows(); i++) offsets[i] = job.table ? job.table[i * job.heads + head] * LOG2_E : 0;
        // A row of queries reads a run of the table. Each copy spills into the next, which then overwrites it.
        for (Index key = 0; key < count; key++) {
            for (Index query = 0; query < count; query += job.window) {
                const float* from = offsets + centre + position[query] - position[key];
                for (Index x = 0; x < job.window; x += LANES) store(bias + key * lanes + query + x, load(from + x));
            }
            store(bias + key * lanes + count, Vec{});
        }
    }

    // Padding, rolling and cutting into windows, as arithmetic on indices.
    void locate(Index index) {
        const Index across = windows_across(), down = windows_down(), image = index / (across * down);
        const Index top = index / across % down * job.window + job.down, left = index % across * job.window + job.right;
        const Index rows = down * job.window, columns = across * job.window;
        masked = top + job.window > rows || left + job.window > columns;
        Index i = 0;
        for (Index y = top; y < top + job.window; y++)
            for (Index x = left; x < left + job.window; x++, i++) {
                const Index row = y < rows ? y : y - rows, column = x < columns ? x : x - columns;
                const bool inside = row < job.height && column < job.width;
                token[i] = inside ? (image * job.height + row) * job.width + column : -1;
                region[i] = 2 * (y >= rows) + (x >= columns);
            }
        for (; i < lanes; i++) region[i] = 0;
    }

    // A head's slice of a token is too short for the processor to see the next one coming.
    void expect(Index index, const float* like_qkv = nullptr) {
        locate(index);
        upcoming.clear();
        for (Index i = 0; i < count; i++) {
            if (token[i] < 0) continue;
            upcoming.add(job.out + token[i] * channels + head * job.size, job.size);
            for (Index which = 0; which < 3; which++) {
                const Index at = (3 * token[i] + which) * channels + head * job.size;
                upcoming.add(job.qkv + at, job.size);
                if (like_qkv) upcoming.add(like_qkv + at, job.size);
            }
        }
    }

    void read_window() {
        const float factor = query_factor() * LOG2_E;
        for (Index i = 0; i < count; i++) {
            const float* from = token[i] < 0 ? job.pad : job.qkv + token[i] * 3 * channels;
            auto part = [&](Index which) { return from ? from + which * channels + head * job.size : nullptr; };
            if (job.scale) q_inverse[i] = inverse_length(part(0)), k_inverse[i] = inverse_length(part(1));
            read_row(part(0), job.scale ? factor * q_inverse[i] : factor, q + i * size);
            read_row(part(1), job.scale ? k_inverse[i] : 1, k + i * size);
            read_row(part(2), 1, v + i * size);
        }
    }

    INLINE float inverse_length(const float* row) const {
        Vec squares{};
        if (row) each_vector(job.size, [&](Index c, Index n) { squares += load(row + c, n) * load(row + c, n); });
        const float square = sum(squares);
        return square > 0 ? 1 / __builtin_sqrtf(square) : 0;  // a padded key is zero
    }

    INLINE void read_row(const float* from, float factor, float* to) const {
        each_vector(job.size, [&](Index c, Index n) { store(to + c, from ? load(from + c, n) * factor : Vec{}); });
    }

    // out[key][query] = keys[key] . queries[query]
    void dot_products(const float* keys, const float* queries, Index n, float* out) {
        transpose_rows(queries, size, n, size, columns, QUERIES, QUERIES);
        multiply({keys, size, 1}, count, job.size, Panels::row_major(columns, QUERIES), ceil_div(n, LANES),
                 Panels::row_major(out, QUERIES), false, upcoming);
    }

    // result[query] = sum over keys of pairs[key][query] * rows[key]
    void mix_keys(const float* pairs, float* rows, Index n) {
        multiply({pairs, 1, QUERIES}, n, count, Panels::row_major(rows, size), size / LANES,
                 Panels::row_major(result, size), false, upcoming);
    }

    // Writes the output of `n` queries. Their probabilities are left as `weights` times `inverse_total`.
    void attend(Index first, Index n) {
        dot_products(k, q + first * size, n, weights);
        for (Index lane = 0; lane < n; lane += LANES) exponentiate(first + lane, lane);
        mix_keys(weights, v, n);
        for (Index i = 0; i < n; i++) {
            if (token[first + i] < 0) continue;
            float* to = job.out + token[first + i] * channels + head * job.size;
            const float *from = result + i * size, inverse = inverse_total[i];
            each_vector(job.size, [&](Index c, Index m) { store(to + c, load(from + c) * inverse, m); });
        }
    }

    INLINE void exponentiate(Index query, Index lane) {
        float* column = weights + lane;
        const Vec own = load(region + query);
        Vec largest = splat(-__builtin_inff()), total{};
        for (Index key = 0; key < count; key++) {
            Vec logit = load(column + key * QUERIES) + load(bias + key * lanes + query);
            if (masked) logit += own != region[key] ? splat(MASK) : Vec{};
            store(column + key * QUERIES, logit);
            largest = most(largest, logit);
        }
        in_groups(count, GROUP {
            EACH x[i] = load(column + (first + i) * QUERIES) - largest;
            exp2_or_zero(x);
            EACH store(column + (first + i) * QUERIES, x[i]), total += x[i];
        });
        store(inverse_total + lane, 1 / total);
    }
};
