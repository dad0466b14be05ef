// LayerNorm over rows, forward and backward.
#pragma once

#include <initializer_list>

#include "map.h"
#include "threads.h"

struct Norm {
    const float *weight, *bias;  // null: no norm
    double eps;
};

struct Moments {
    float mean, inverse_deviation;
};

// The lanes of the result add up to the sum of term(x) over the row.
template <class Term> INLINE Vec sum_by_lane(const float* row, Index width, Term term) {
    Vec totals[SEVERAL] = {};
    in_groups(width / LANES, GROUP { EACH totals[i] += term(load(row + (first + i) * LANES)); });
    if (const Index n = width % LANES) totals[0] += first_lanes(term(load(row + width - n, n)), n);
    return totals[0] + totals[1] + (totals[2] + totals[3]);
}

INLINE Moments moments(const float* row, Index width, float eps) {
    auto mean_of = [&](auto term) __attribute__((always_inline)) {
        return sum(sum_by_lane(row, width, term)) * (1.0f / width);
    };
    const float mean = mean_of([](Vec x) { return x; });
    return {mean, 1 / __builtin_sqrtf(mean_of([=](Vec x) { return (x - mean) * (x - mean); }) + eps)};
}

constexpr Index NORM_ROWS = 64;  // of one task

// out = base + factor * norm(x). `out` may be `x`.
struct NormJob {
    const float* x;
    Index tokens;
    Norm norm;
    const float* base;  // in the layout of `out`; or null
    Map out;
};

struct NormWorker {
    const NormJob job;
    NormWorker(const NormJob& job, Scratch&) : job(job) {}

    void run(Index task) {
        const Index width = job.out.width;
        for (Index token = task * NORM_ROWS; token < least((task + 1) * NORM_ROWS, job.tokens); token++) {
            const float *x = job.x + token * width, *base = job.base ? job.base + job.out.row(token) * width : nullptr;
            float* out = job.out.at(token);
            const Moments m = moments(x, width, job.norm.eps);
            const float factor = job.out.factor(token);
            each_vector(width, [&](Index c, Index n) {
                Vec y = (load(x + c, n) - m.mean) * m.inverse_deviation;
                y = (y * load(job.norm.weight + c, n) + load(job.norm.bias + c, n)) * factor;
                store(out + c, base ? y + load(base + c, n) : y, n);
            });
        }
    }
};

struct NormBackwardJob {
    Map x, grad;
    Index tokens;
    Norm norm;
    const float* bypass;  // a gradient that reached x around the norm, or null
    Index parts;
    float* grad_x;           // it and `bypass` are in the layout of `x`
    float* grad_parameters;  // (parts, 2, width), zeroed: weight and bias, to be summed over the parts
    Index recompute;         // overwrite `grad` with norm(x)
};

struct NormBackwardWorker {
    const NormBackwardJob job;
    NormBackwardWorker(const NormBackwardJob& job, Scratch&) : job(job) {}

    void run(Index part) {
        const Index width = job.x.width, end = share(job.tokens, job.parts, part + 1);
        const Norm norm = job.norm;
        float *grad_weight = job.grad_parameters + 2 * part * width, *grad_bias = grad_weight + width;
        for (Index token = share(job.tokens, job.parts, part); token < end; token++) {
            const Index at = job.x.row(token) * width;
            const float *x = job.x.at(token), *bypass = job.bypass ? job.bypass + at : nullptr;
            float *grad_y = job.grad.at(token), *grad_x = job.grad_x + at;
            const float factor = job.grad.factor(token);
            const Moments m = moments(x, width, norm.eps);
            auto unit = [=](Index c, Index n) { return (load(x + c, n) - m.mean) * m.inverse_deviation; };
            Vec total{}, along{};
            each_vector(width, [&](Index c, Index n) __attribute__((always_inline)) {
                UNROLL for (const float* next : {x, (const float*)grad_y, (const float*)grad_x, bypass ? bypass : x})
                    __builtin_prefetch(next + c + AHEAD);
                Vec grad = load(grad_y + c, n) * factor, u = unit(c, n), scaled = grad * load(norm.weight + c, n);
                store(grad_weight + c, load(grad_weight + c, n) + grad * u, n);
                store(grad_bias + c, load(grad_bias + c, n) + grad, n);
                total += scaled;
                along += scaled * u;
            });
            const float mean = sum(total) / width, slope = sum(along) / width;
            each_vector(width, [&, recompute = job.recompute](Index c, Index n) __attribute__((always_inline)) {
                Vec u = unit(c, n), weight = load(norm.weight + c, n);
                Vec grad = (load(grad_y + c, n) * factor * weight - mean - u * slope) * m.inverse_deviation;
                store(grad_x + c, bypass ? grad + load(bypass + c, n) : grad, n);
                if (recompute) store(grad_y + c, u * weight + load(norm.bias + c, n), n);
            });
        }
    }

    static constexpr Index AHEAD = 768;  // floats; the processor's own prefetching stops at the end of each page
};
