// What a linear layer's backward pass needs besides `swinkit_linear`: its transposed weight, and its weight's gradient.
#pragma once

#include "product.h"
#include "threads.h"

struct TransposeJob {
    const float* x;
    Index rows, columns;
    float* out;
};

struct TransposeWorker {
    static constexpr Index BAND = 32;
    const TransposeJob& job;
    TransposeWorker(const TransposeJob& job, Scratch&) : job(job) {}

    void run(Index task) {
        const Index first = task * BAND, rows = least(BAND, job.rows - first);
        transpose_rows(job.x + first * job.columns, job.columns, rows, job.columns, job.out + first, job.rows, rows);
    }
};

// grad_weight[o][i] = sum over tokens of grad[t][o] * x[t][i]. A task is one block of it, over one part of the tokens.
struct WeightGradJob {
    const float *grad, *x;
    Index tokens, outputs, inputs;
    Index gelu;  // the layer's input was gelu(x)
    Index parts;
    float *grad_weight, *grad_bias;  // (parts, outputs, inputs) and (parts, outputs), to be summed over the parts
};

struct WeightGradWorker {
    static constexpr Index BLOCK = 384, STEP = 128;  // rows and columns of a block; tokens multiplied at a time
    const WeightGradJob job;
    float *slivers, *bias;  // `slivers` holds the gradient as (rows / ROWS, STEP, ROWS)
    Panels input, sums;
    Upcoming upcoming;

    WeightGradWorker(const WeightGradJob& job, Scratch& scratch)
        : job(job), slivers(scratch.take(BLOCK * STEP)), bias(scratch.take(BLOCK)),
          input(Panels::packed(scratch.take(BLOCK * (STEP + 1)), STEP + 1)),
          sums(Panels::row_major(scratch.take(BLOCK * (BLOCK + 16)), BLOCK + 16)), upcoming(scratch, 2 * STEP) {}

    static Index blocks(Index length) { return ceil_div(length, BLOCK); }

    void run(Index task) {
        const Index across = blocks(job.inputs), down = blocks(job.outputs), part = task / (across * down);
        const Index left = task % across * BLOCK, columns = least(BLOCK, job.inputs - left);
        const Index top = task / across % down * BLOCK, rows = least(BLOCK, job.outputs - top);
        const Index begin = share(job.tokens, job.parts, part), total = share(job.tokens, job.parts, part + 1) - begin;
        const Index steps = ceil_div(total, STEP);
        memset(bias, 0, BLOCK * sizeof(float));
        for (Index step = 0; step < steps; step++) {
            const Index first = begin + share(total, steps, step);
            const Index tokens = begin + share(total, steps, step + 1) - first;
            for (Index t = 0; t < tokens; t++) {
                read_input(job.x + (first + t) * job.inputs + left, columns, t);
                read_grad(job.grad + (first + t) * job.outputs + top, rows, t, left == 0);
            }
            upcoming.clear();
            for (Index t = least(first + tokens + STEP, begin + total) - 1; t >= first + tokens; t--) {
                upcoming.add(job.x + t * job.inputs + left, columns);
                upcoming.add(job.grad + t * job.outputs + top, rows);
            }
            for (Index r = 0; r < rows; r += ROWS)
                multiply({slivers + r * STEP, 1, ROWS}, least<Index>(ROWS, rows - r), tokens, input,
                         ceil_div(columns, LANES), sums.from_row(r), step > 0, upcoming);
        }
        const Index row = part * job.outputs + top;
        for (Index r = 0; r < rows; r++)
            memcpy(job.grad_weight + (row + r) * job.inputs + left, sums.at(r, 0), columns * sizeof(float));
        if (left == 0) memcpy(job.grad_bias + row, bias, rows * sizeof(float));
    }

    INLINE void read_input(const float* row, Index columns, Index t) {
        in_groups(ceil_div(columns, LANES), GROUP {
            EACH x[i] = load(row + (first + i) * LANES, columns - (first + i) * LANES);
            if (job.gelu) gelu(x);
            EACH store(input.at(t, first + i), x[i]);
        });
    }

    INLINE void read_grad(const float* grad, Index rows, Index t, bool with_bias) {
        Index r = 0;
        for (; r + ROWS <= rows; r += ROWS) memcpy(slivers + r * STEP + t * ROWS, grad + r, ROWS * sizeof(float));
        if (r < rows) memcpy(slivers + r * STEP + t * ROWS, grad + r, (rows - r) * sizeof(float));
        if (!with_bias) return;
        each_vector(rows, [&](Index c, Index n) { store(bias + c, load(bias + c) + load(grad + c, n)); });
    }
};
