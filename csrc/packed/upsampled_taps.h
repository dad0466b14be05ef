// The second half of a 3 x 3 convolution over an upsampled map. `convolve_upsampled` in swinkit/models explains it.
#pragma once

#include "../threads.h"

namespace packed {

// out += each tap's result, upsampled bilinearly to the size of `out` and shifted by the tap's offset.
struct UpsampledTapsJob {
    const float* taps;  // (batch, rows, columns, 3, 3, channels)
    Index batch, rows, columns, channels;
    Index height, width;
    float* out;  // (batch, height, width, channels)
};

// A task is one row of the output.
struct UpsampledTapsWorker {
    const UpsampledTapsJob& job;
    float* row;  // (columns, 3, channels): the taps, upsampled and summed along the height

    UpsampledTapsWorker(const UpsampledTapsJob& job, Scratch& s)
        : job(job), row(s.take(job.columns * 3 * job.channels)) {}

    // The six terms of one output cell along one axis: two neighbours for each of three taps.
    struct Terms {
        Index offset[6];
        float weight[6];

        Terms(Index cell, Index fine, Index coarse, Index cell_stride, Index tap_stride) {
            for (Index tap = 0; tap < 3; tap++) {
                const Index at = cell + tap - 1;
                const float source = most(float(coarse) / fine * (at + 0.5f) - 0.5f, 0.0f);
                const Index low = least<Index>(source, coarse - 1), high = least(low + 1, coarse - 1);
                const float inside = at >= 0 && at < fine, fraction = source - low;
                offset[2 * tap] = low * cell_stride + tap * tap_stride;
                offset[2 * tap + 1] = high * cell_stride + tap * tap_stride;
                weight[2 * tap] = inside * (1 - fraction);
                weight[2 * tap + 1] = inside * fraction;
            }
        }

        INLINE void apply(const float* from, Index count, float* to, bool add) const {
            each_vector(count, [&](Index c, Index n) __attribute__((always_inline)) {
                Vec total = add ? load(to + c, n) : Vec{};
                UNROLL for (int i = 0; i < 6; i++) total += load(from + offset[i] + c, n) * weight[i];
                store(to + c, total, n);
            });
        }
    };

    void run(Index task) {
        const Index three = 3 * job.channels, coarse_row = job.columns * 3 * three;
        const float* image = job.taps + task / job.height * job.rows * coarse_row;
        const Terms down(task % job.height, job.height, job.rows, coarse_row, three);
        for (Index x = 0; x < job.columns; x++) down.apply(image + x * 3 * three, three, row + x * three, false);
        for (Index x = 0; x < job.width; x++)
            Terms(x, job.width, job.columns, three, job.channels)
                .apply(row, job.channels, job.out + (task * job.width + x) * job.channels, true);
    }
};

}  // namespace packed
