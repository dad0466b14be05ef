// Linear layers and the whole MLP for inference, over tiles of tokens that stay in cache.
//
// A tile is transposed on the way in, so that its tokens are the lanes, and back on the way out. The norm happens
// during the first move; the bias and the residual sum during the second.
#pragma once

#include <initializer_list>

#include "norm.h"
#include "product.h"

constexpr Index TILE = 96;    // tokens, at most
constexpr Index DEPTH = 384;  // input channels multiplied at a time
constexpr Index CHUNK = 192;  // output channels computed at a time
static_assert(TILE % PANEL == 0 && CHUNK % ROWS == 0 && CHUNK % LANES == 0);

struct Layer {
    const float *weight, *bias;  // (outputs, inputs); (outputs,) or null
    Index outputs, inputs;
};

struct Tile {
    Index first, tokens, vectors;
};

// The tokens are cut into one part for each thread, and each part into tiles. The parts are equal to within a vector:
// to within a panel, one of two threads would get 161 of DINOv2's 257 tokens.
struct Tiling {
    Index tokens, count, parts;

    // There is one part if the threads could share only tiles of under half size.
    Tiling(Index tokens, Index threads) : tokens(tokens) {
        const Index fewest = ceil_div(tokens, TILE), even = round_up(fewest, threads);
        parts = tokens >= even * TILE / 2 ? threads : 1;
        count = round_up(fewest, parts);
    }

    // Consecutive tiles lie in different parts, so that the threads take tiles of one size at the same time.
    Tile operator[](Index index) const {
        const Index part = index % parts, step = index / parts, steps = count / parts, all = ceil_div(tokens, LANES);
        const Index start = share(all, parts, part) * LANES, end = least(share(all, parts, part + 1) * LANES, tokens);
        const Index panels = ceil_div(end - start, PANEL), first = start + share(panels, steps, step) * PANEL;
        const Index length = least(start + share(panels, steps, step + 1) * PANEL, end) - first;
        return {first, length, ceil_div(length, LANES)};
    }
};

inline Panels take_tile(Scratch& scratch, Index channels) {
    channels = round_up(channels, LANES);
    return Panels::packed(scratch.take(channels * TILE), channels);
}

// Lanes past the tile's last token repeat it.
inline void read_tile(const float* x, Index width, const Tile tile, const Norm norm, const Panels to) {
    for (Index v = 0; v < tile.vectors; v++) {
        const float* rows[LANES];
        float mean[LANES] = {}, scale[LANES] = {};
        for (int t = 0; t < LANES; t++) {
            rows[t] = x + (tile.first + least(v * LANES + t, tile.tokens - 1)) * width;
            if (!norm.weight) continue;
            const Moments m = moments(rows[t], width, norm.eps);
            mean[t] = m.mean, scale[t] = m.inverse_deviation;
        }
        float* column = to.at(0, v);
        each_vector(width, [&](Index c, Index n) __attribute__((always_inline)) {
            Vec square[LANES];
            UNROLL for (int t = 0; t < LANES; t++) square[t] = load(rows[t] + c, n);
            if (norm.weight) {
                Vec weight = load(norm.weight + c, n), bias = load(norm.bias + c, n);
                UNROLL for (int t = 0; t < LANES; t++) square[t] = (square[t] - mean[t]) * scale[t] * weight + bias;
            }
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) store(column + (c + i) * PANEL, square[i]);
        });
    }
}

struct Output {
    float* out;
    const float* scale;  // of each channel of the results, or null
    const float* base;   // that they are then added to, or null
};

// One vector's worth of tokens. WHOLE says that all of them exist, which leaves the loops without branches.
template <bool WHOLE>
void write_tokens(const float* column, Index token, Index tokens, const Layer layer, Index first, Index channels,
                  const Output to) {
    constexpr int N = LANES;
    Index row[N];
    EACH row[i] = (token + (WHOLE || i < tokens ? i : 0)) * layer.outputs + first;
    each_vector(channels, [&](Index c, Index n) __attribute__((always_inline)) {
        Vec y[N], bias = layer.bias ? load(layer.bias + first + c, n) : Vec{};
        EACH y[i] = i < n ? load(column + (c + i) * PANEL) : Vec{};
        transpose(y);
        const Vec scale = to.scale ? load(to.scale + first + c, n) : splat(1);
        EACH y[i] = (y[i] + bias) * scale;
        if (to.base) EACH y[i] += load(to.base + row[i] + c, n);
        EACH if (WHOLE || i < tokens) store(to.out + row[i] + c, y[i], n);
    });
}

inline void write_tile(Panels from, Tile tile, const Layer& layer, Index first, Index channels, const Output& to) {
    for (Index v = 0; v < tile.vectors; v++) {
        const Index tokens = tile.tokens - v * LANES;
        (tokens >= LANES ? write_tokens<true> : write_tokens<false>)(from.at(0, v), tile.first + v * LANES, tokens,
                                                                     layer, first, channels, to);
    }
}

// Queues the memory that write_tile will touch.
inline void expect(Upcoming& upcoming, Tile tile, const Layer& layer, Index first, Index channels, const Output& to) {
    upcoming.clear();
    for (const float* map : {static_cast<const float*>(to.out), to.base})
        for (Index t = tile.tokens - 1; map && t >= 0; t--)
            upcoming.add(map + (tile.first + t) * layer.outputs + first, channels);
}

// One token by itself, with the channels in the lanes. `x` and `out` point at its column in their tiles.
inline void multiply_token(const float* weight, Index stride, Index rows, Index depth, const float* x, float* out,
                           bool add) {
    float token[DEPTH];
    for (Index k = 0; k < depth; k++) token[k] = x[k * PANEL];
    in_groups(rows, GROUP {
        EACH x[i] = Vec{};
        each_vector(depth, [&](Index k, Index n) __attribute__((always_inline)) {
            EACH x[i] += load(weight + (first + i) * stride + k, n) * load(token + k, n);
        });
        EACH out[(first + i) * PANEL] = sum(x[i]) + (add ? out[(first + i) * PANEL] : 0);
    });
}

// out (+)= a block of weights, at most DEPTH wide, times the tile.
inline void multiply_tile(const float* weight, Index stride, Index rows, Index depth, Panels x, Tile tile, Panels out,
                          bool add, Upcoming& upcoming) {
    if (tile.tokens % LANES != 1)
        return multiply({weight, stride, 1}, rows, depth, x, tile.vectors, out, add, upcoming);
    // 7 x 7 is one more than a multiple of every vector width, and a vector for that one token would be nearly empty.
    const Index last = tile.vectors - 1;
    multiply({weight, stride, 1}, rows, depth, x, last, out, add, upcoming);
    multiply_token(weight, stride, rows, depth, x.at(0, last), out.at(0, last), add);
}

// out = weight[first : first + channels] times the tile, without the bias.
inline void apply(const Layer& layer, Index first, Index channels, Panels x, Tile tile, Panels out,
                  Upcoming& upcoming) {
    for (Index k = 0; k < layer.inputs; k += DEPTH)
        multiply_tile(layer.weight + first * layer.inputs + k, layer.inputs, channels, least(DEPTH, layer.inputs - k),
                      x.from_row(k), tile, out, k > 0, upcoming);
}

struct LinearJob {
    const float* x;
    Index tokens;
    Norm norm;
    Layer layer;
    Index gelu;  // of the result
    Output output;
};

struct LinearPlan : LinearJob {
    Tiling tiles;
    Index splits;  // a task is one of the `splits` ranges of output channels, for one tile
};

inline void add_bias_and_gelu(Panels tile, Index vectors, const float* bias, Index channels) {
    for (Index v = 0; v < vectors; v++) {
        float* column = tile.at(0, v);
        in_groups(channels, GROUP {
            EACH x[i] = load(column + (first + i) * PANEL) + (bias ? bias[first + i] : 0);
            gelu(x);
            EACH store(column + (first + i) * PANEL, x[i]);
        });
    }
}

struct LinearWorker {
    const LinearPlan& job;
    Panels input, result;
    Upcoming upcoming;
    Index tile_in_input = -1;

    LinearWorker(const LinearPlan& job, Scratch& scratch)
        : job(job), input(take_tile(scratch, job.layer.inputs)), result(take_tile(scratch, CHUNK)),
          upcoming(scratch, 2 * TILE) {}

    void run(Index task) {
        const Index index = task / job.splits, split = task % job.splits, units = ceil_div(job.layer.outputs, UNIT);
        const Tile tile = job.tiles[index];
        if (index != tile_in_input) read_tile(job.x, job.layer.inputs, tile, job.norm, input);
        tile_in_input = index;
        const Index end = least(share(units, job.splits, split + 1) * UNIT, job.layer.outputs);
        for (Index first = share(units, job.splits, split) * UNIT; first < end; first += CHUNK) {
            const Index channels = least(CHUNK, end - first);
            Layer layer = job.layer;
            expect(upcoming, tile, layer, first, channels, job.output);
            apply(layer, first, channels, input, tile, result, upcoming);
            if (job.gelu) {
                add_bias_and_gelu(result, tile.vectors, layer.bias ? layer.bias + first : nullptr, channels);
                layer.bias = nullptr;
            }
            write_tile(result, tile, layer, first, channels, job.output);
        }
    }

    static constexpr Index UNIT = 48;  // channels: whole register blocks and whole cache lines
};

// out = base + fc2(gelu(fc1(norm(x)))). The hidden map never leaves the cache.
struct MlpJob {
    const float* x;
    Index tokens;
    Norm norm;
    Layer fc1, fc2;
    Output output;
};

struct MlpPlan : MlpJob {
    Tiling tiles;
};

struct MlpWorker {
    const MlpPlan& job;
    Panels input, hidden, result;
    Upcoming upcoming;

    MlpWorker(const MlpPlan& job, Scratch& scratch)
        : job(job), input(take_tile(scratch, job.fc1.inputs)), hidden(take_tile(scratch, DEPTH)),
          result(take_tile(scratch, job.fc2.outputs)), upcoming(scratch, 2 * TILE) {}

    void run(Index index) {
        const Tile tile = job.tiles[index];
        const Layer &fc1 = job.fc1, &fc2 = job.fc2;
        read_tile(job.x, fc1.inputs, tile, job.norm, input);
        upcoming.clear();
        for (Index first = 0; first < fc1.outputs; first += DEPTH) {
            const Index channels = least(DEPTH, fc1.outputs - first);
            apply(fc1, first, channels, input, tile, hidden, upcoming);
            add_bias_and_gelu(hidden, tile.vectors, fc1.bias ? fc1.bias + first : nullptr, channels);
            if (first + channels == fc1.outputs) expect(upcoming, tile, fc2, 0, fc2.outputs, job.output);
            multiply_tile(fc2.weight + first, fc2.inputs, fc2.outputs, channels, hidden, tile, result, first > 0,
                          upcoming);
        }
        write_tile(result, tile, fc2, 0, fc2.outputs, job.output);
    }
};
