// RoIAlign (He et al. 2017) on a map whose channels are last in memory, for inference.
//
// It gives what torchvision's does with `aligned=True` and two samples a side. That one takes a copy with the channels
// first, and runs on one thread.
#pragma once

#include "threads.h"

struct RoiAlignJob {
    const float* x;  // (batch, height, width, channels)
    Index height, width, channels;
    const float* regions;  // (count, 5): the image's index, then left, top, right and bottom in pixels
    Index count, side;
    double scale;  // cells of the map for each pixel
    float* out;    // (count, side, side, channels)
};

// A task is one region.
struct RoiAlignWorker {
    const RoiAlignJob& job;
    RoiAlignWorker(const RoiAlignJob& job, Scratch&) : job(job) {}

    // The cells that one bin reads along one axis: two neighbours for each of two samples.
    struct Cells {
        Index index[4] = {};
        float weight[4] = {};

        Cells(float start, float end, Index bin, Index bins, Index length) {
            const float size = (end - start) / bins;
            for (int sample = 0; sample < 2; sample++) {
                float at = start + bin * size + (sample + 0.5f) * size / 2;
                if (!(at >= -1 && at <= length)) continue;  // also NaN
                at = least<float>(most(at, 0.0f), length - 1);
                const Index low = at;
                index[2 * sample] = low, index[2 * sample + 1] = least(low + 1, length - 1);
                weight[2 * sample] = (1 - (at - low)) / 2, weight[2 * sample + 1] = (at - low) / 2;
            }
        }
    };

    void run(Index task) {
        const float* region = job.regions + 5 * task;
        auto edge = [&](int which) { return region[which] * float(job.scale) - 0.5f; };
        const float* image = job.x + Index(region[0]) * job.height * job.width * job.channels;
        float* to = job.out + task * job.side * job.side * job.channels;
        for (Index y = 0; y < job.side; y++) {
            const Cells down(edge(2), edge(4), y, job.side, job.height);
            for (Index x = 0; x < job.side; x++, to += job.channels) {
                const Cells across(edge(1), edge(3), x, job.side, job.width);
                each_vector(job.channels, [&](Index c, Index n) __attribute__((always_inline)) {
                    Vec total{};
                    UNROLL for (int i = 0; i < 4; i++) {
                        const float* row = image + down.index[i] * job.width * job.channels + c;
                        Vec sum{};
                        UNROLL for (int j = 0; j < 4; j++)
                            sum += load(row + across.index[j] * job.channels, n) * across.weight[j];
                        total += sum * down.weight[i];
                    }
                    store(to + c, total, n);
                });
            }
        }
    }
};
