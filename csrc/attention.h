// Shifted-window attention on tokens that stay in place.
//
// A task is one head over a run of windows. Logits are held as (key, query) with the queries in the lanes, so the
// softmax needs no sum across lanes, and in units of log 2, so its exponential needs no scaling. Keys and values are
// read where they lie, which lets a head's work fit in the first-level cache.
#pragma once

#include "product.h"
#include "windows.h"

struct AttentionJob {
    const float* qkv;                  // (batch, height, width, 3, heads, size)
    const float *pad, *table, *scale;  // (3, heads, size); (window.table_rows(), heads); (heads,); each may be null
    Index batch, height, width, heads, size;
    Window window;
    Index runs;  // that the windows are shared among
    float* out;  // (batch, height, width, heads, size)
};

constexpr Index QUERIES = 64;  // worked on at a time

// The relative position bias of one head at a time.
//
// The keys in one column of the window use a strip of the table that is one window wide. Each strip is stored on its
// own, so a key's biases are consecutive rows of a strip, and lie in the order of the queries.
class Bias {
    const AttentionJob job;
    const Index floats, slots;  // of one head's strips; heads whose strips are kept
    Index* held;                // the head in each slot
    float *own_table, *strips;
    const float* current = nullptr;
    int32_t* start;  // of each key's biases

public:
    Bias(const AttentionJob& job, Index slots, Scratch& s)
        : job(job), floats(job.window.width * job.window.table_height() * job.window.width + LANES), slots(slots),
          held(s.take<Index>(slots)), own_table(s.take(job.window.table_rows() + LANES)),
          strips(s.take(slots * floats)), start(s.take<int32_t>(job.window.area())) {
        const Index height = job.window.height, width = job.window.width;
        for (Index slot = 0; s.memory && slot < slots; slot++) held[slot] = -1;
        for (Index y = 0; s.memory && y < height; y++)
            for (Index x = 0; x < width; x++) start[y * width + x] = (x * (2 * height - 1) + height - 1 - y) * width;
    }

    void use_head(Index head) {
        float* to = strips + head % slots * floats;
        current = to;
        if (std::exchange(held[head % slots], head) == head) return;
        const Window w = job.window;
        for (Index i = 0; i < w.table_rows(); i++)
            own_table[i] = job.table ? job.table[i * job.heads + head] * LOG2_E : 0;
        for (Index x = 0; x < w.width; x++)
            for (Index y = 0; y < w.table_height(); y++, to += w.width)  // each copy spills into the next one's place
                for (Index i = 0; i < w.width; i += LANES)
                    store(to + i, load(own_table + y * w.table_width() + w.width - 1 - x + i));
        store(to, Vec{});
    }

    const float* of_key(Index key) const { return current + start[key]; }
};

struct AttentionWorker : WindowFinder {
    const AttentionJob job;
    const Index count, size, channels;  // tokens in a window; the head's size in whole vectors
    Index head = -1;
    Bias bias;
    float* zeros;                    // the padding token, if the job has none
    const float **source, **value;   // each token's query, which its key and value follow; its value in whole vectors
    float* padded_values;            // (count, size), if the head's size is not whole vectors
    float *q_inverse, *k_inverse;    // V2: one over each length
    float *columns, *weights;        // the scaled queries, (size, QUERIES); (count, QUERIES)
    float *largest, *inverse_total;  // (QUERIES,) each
    Upcoming upcoming;

    AttentionWorker(const AttentionJob& job, Scratch& s, Index heads_kept = 1)
        : WindowFinder(job.window, job.height, job.width, s), job(job), count(window.area()),
          size(round_up(job.size, LANES)), channels(job.heads * job.size), bias(job, heads_kept, s),
          zeros(s.take(3 * channels)), source(s.take<const float*>(count)), value(s.take<const float*>(count)),
          padded_values(s.take(size == job.size ? 0 : count * size)), q_inverse(s.take(round_up(count, LANES))),
          k_inverse(s.take(round_up(count, LANES))), columns(s.take(size * QUERIES)), weights(s.take(count * QUERIES)),
          largest(s.take(QUERIES)), inverse_total(s.take(QUERIES)), upcoming(s, 7 * count) {
        if (s.memory && !job.pad) memset(zeros, 0, 3 * channels * sizeof(float));
    }

    Index first_window(Index run) const {
        return share(job.batch * window.count_in(job.height, job.width), job.runs, run);
    }
    float query_factor() const { return job.scale ? job.scale[head] : 1 / __builtin_sqrtf(job.size); }
    void use_head(Index wanted) { bias.use_head(head = wanted); }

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
        find_tokens();
        for (Index first = 0; first < count; first += QUERIES) attend(first, least(QUERIES, count - first));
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

    void find_tokens() {
        const float *qkv = job.qkv + head * job.size, *pad = (job.pad ? job.pad : zeros) + head * job.size;
        for (Index i = 0, width = channels; i < count; i++) {
            source[i] = token[i] < 0 ? pad : qkv + token[i] * 3 * width;
            value[i] = source[i] + 2 * width;
        }
        for (Index i = 0; size != job.size && i < count; i++) {
            float* padded = padded_values + i * size;
            each_vector(job.size, [&](Index c, Index n) { store(padded + c, load(value[i] + c, n)); });
            value[i] = padded;
        }
        if (job.scale) inverse_lengths(0, q_inverse), inverse_lengths(channels, k_inverse);
    }

    void inverse_lengths(Index offset, float* to) const {
        for (Index first = 0; first < count; first += LANES) {
            Vec squares[LANES] = {};
            for (Index i = 0; i < least<Index>(LANES, count - first); i++) {
                const float* row = source[first + i] + offset;
                each_vector(job.size, [&](Index c, Index n) { squares[i] += load(row + c, n) * load(row + c, n); });
            }
            const Vec square = sum_rows(squares);
            store(to + first, square > 0 ? 1 / square_root(square) : Vec{});  // a padded key is zero
        }
    }

    // Writes the output of `n` queries. Their probabilities are left as `weights` times `inverse_total`.
    void attend(Index first, Index n) {
        transpose_rows([&](Index i) { return source[first + i]; }, n, job.size, columns, QUERIES, QUERIES);
        const float factor = query_factor() * LOG2_E;
        for (Index lane = 0; lane < n; lane += LANES) {
            const Vec scale = job.scale ? factor * load(q_inverse + first + lane) : splat(factor);
            for (Index c = 0; c < job.size; c++)
                store(columns + c * QUERIES + lane, load(columns + c * QUERIES + lane) * scale);
            store(largest + lane, splat(-__builtin_inff()));
        }
        each_block(count, ceil_div(n, LANES), [&]<int R, int V>(Index key, Index vector) {
            upcoming.request();
            find_logits<R, V>(key, vector * LANES, first);
        });
        for (Index lane = 0; lane < n; lane += LANES) exponentiate(lane);
        each_block(n, size / LANES, [&]<int R, int V>(Index query, Index vector) {
            upcoming.request();
            mix_values<R, V>(query, vector * LANES, first);
        });
    }

    // Of R keys, and V vectors of the queries that start at `first`.
    template <int R, int V> __attribute__((noinline)) void find_logits(Index key, Index lane, Index first) {
        const float *keys[R], *queries = columns + lane;
        UNROLL for (int r = 0; r < R; r++) keys[r] = source[key + r] + channels;
        Vec x[R][V], top[V];
        sum_products(x, job.size, [&](int r, Index c) { return keys[r][c]; },
                     [&](Index c) { return queries + c * QUERIES; });
        if (job.scale) EACH_SUM x[r][v] *= k_inverse[key + r];
        EACH_SUM x[r][v] += load(bias.of_key(key + r) + first + lane + v * LANES);
        const float* own_region = region + first + lane;
        const Vec mask = splat(float(window.mask) * LOG2_E);
        if (masked) EACH_SUM x[r][v] += load(own_region + v * LANES) != region[key + r] ? mask : Vec{};
        UNROLL for (int v = 0; v < V; v++) top[v] = load(largest + lane + v * LANES);
        float* to = weights + key * QUERIES + lane;
        EACH_SUM store(to + r * QUERIES + v * LANES, x[r][v]), top[v] = most(top[v], x[r][v]);
        UNROLL for (int v = 0; v < V; v++) store(largest + lane + v * LANES, top[v]);
    }

    INLINE void exponentiate(Index lane) {
        float* column = weights + lane;
        const Vec top = load(largest + lane);
        Vec total{};
        in_groups(count, GROUP {
            EACH x[i] = load(column + (first + i) * QUERIES) - top;
            exp2_or_zero(x);
            EACH store(column + (first + i) * QUERIES, x[i]), total += x[i];
        });
        store(inverse_total + lane, 1 / total);
    }

    // The output of R queries, in V vectors of channels.
    template <int R, int V> __attribute__((noinline)) void mix_values(Index query, Index c, Index first) {
        const float *pairs = weights + query, **rows = value;
        Vec x[R][V];
        sum_products(x, count, [&](int r, Index key) { return pairs[key * QUERIES + r]; },
                     [&](Index key) { return rows[key] + c; });
        UNROLL for (int r = 0; r < R; r++) {
            if (token[first + query + r] < 0) continue;
            float* to = job.out + token[first + query + r] * channels + head * job.size + c;
            UNROLL for (int v = 0; v < V; v++)
                store(to + v * LANES, x[r][v] * inverse_total[query + r], job.size - c - v * LANES);
        }
    }
};
