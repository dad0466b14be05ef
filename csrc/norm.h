// LayerNorm over rows, forward and backward.
#pragma once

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

// What a residual branch is added to: out = base + keep[image] * branch.
struct Residual {
    const float *base, *keep;  // null: zeros; ones
    Index image_tokens;

    float factor(Index token) const { return keep ? keep[token / image_tokens] : 1; }
};

constexpr Index NORM_ROWS = 64;  // of one task

// out = residual + norm(x). `out` may be `x`.
struct NormJob {
    const float* x;
    Index tokens, width;
    Norm norm;
    Residual residual;
    float* out;
};

struct NormWorker {
    const NormJob job;
    NormWorker(const NormJob& job, Scratch&) : job(job) {}

    void run(Index task) {
        for (Index token = task * NORM_ROWS; token < least((task + 1) * NORM_ROWS, job.tokens); token++) {
            const Index at = token * job.width;
            const Moments m = moments(job.x + at, job.width, job.norm.eps);
            const float keep = job.residual.factor(token);
            each_vector(job.width, [&](Index c, Index n) {
                Vec y = (load(job.x + at + c, n) - m.mean) * m.inverse_deviation;
                y = (y * load(job.norm.weight + c, n) + load(job.norm.bias + c, n)) * keep;
                store(job.out + at + c, job.residual.base ? y + load(job.residual.base + at + c, n) : y, n);
            });
        }
    }
};

struct NormBackwardJob {
    const float *x, *grad;
    Index tokens, width;
    Norm norm;
    const float* bypass;  // a gradient that reached x around the norm, or null
    Index parts;
    float* grad_x;
    float* grad_parameters;  // (parts, 2, width), zeroed: weight and bias, to be summed over the parts
    float* y;                // norm(x) again, or null; it may be `grad`
};

struct NormBackwardWorker {
    const NormBackwardJob job;
    NormBackwardWorker(const NormBackwardJob& job, Scratch&) : job(job) {}

    void run(Index part) {
        const Index width = job.width, end = share(job.tokens, job.parts, part + 1);
        float *grad_weight = job.grad_parameters + 2 * part * width, *grad_bias = grad_weight + width;
        for (Index token = share(job.tokens, job.parts, part); token < end; token++) {
            const Index at = token * width;
            const Moments m = moments(job.x + at, width, job.norm.eps);
            auto unit = [&](Index c, Index n) { return (load(job.x + at + c, n) - m.mean) * m.inverse_deviation; };
            Vec total{}, along{};
            each_vector(width, [&](Index c, Index n) {
                Vec grad = load(job.grad + at + c, n), u = unit(c, n), scaled = grad * load(job.norm.weight + c, n);
                store(grad_weight + c, load(grad_weight + c, n) + grad * u, n);
                store(grad_bias + c, load(grad_bias + c, n) + grad, n);
                total += scaled;
                along += scaled * u;
            });
            const float mean = sum(total) / width, slope = sum(along) / width;
            each_vector(width, [&](Index c, Index n) {
                Vec u = unit(c, n), weight = load(job.norm.weight + c, n);
                Vec grad = (load(job.grad + at + c, n) * weight - mean - u * slope) * m.inverse_deviation;
                store(job.grad_x + at + c, job.bypass ? grad + load(job.bypass + at + c, n) : grad, n);
                if (job.y) store(job.y + at + c, u * weight + load(job.norm.bias + c, n), n);
            });
        }
    }
};
