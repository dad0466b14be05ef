// RoIAlign (He et al. 2017) on a map whose channels are last in memory, forward and backward.
//
// It gives what torchvision's does with `aligned=True`. That one takes a copy with the channels first, and runs on one
// thread.
#pragma once

#include "threads.h"

struct RoiAlignJob {
    float* map;  // (batch, height, width, channels)
    Index batch, height, width, channels;
    const float* regions;  // (count, 5): the image's index, then left, top, right and bottom in pixels
    Index count, side;
    Index samples;   // along each side of a bin; 0 is one for each cell that the side spans
    double scale;    // cells of the map for each pixel
    float* pooled;   // (count, side, side, channels)
    Index backward;  // add the gradient of `map` to it, given that of `pooled`
};

struct Tap {
    Index cell;
    float weight;
};

struct Taps {
    Tap *first, *last;
    const Tap* begin() const { return first; }
    const Tap* end() const { return last; }

    // Samples come in order, so only the last two cells can come again.
    void add(Index cell, float weight) {
        Tap* tap = last - least<Index>(last - first, 2);
        while (tap < last && tap->cell != cell) tap++;
        if (tap == last) *last++ = {cell, 0};
        tap->weight += weight;
    }
};

// The cells that each bin of a region reads along one axis. Bilinear samples are separable, and so is their mean.
class BinTaps {
    static constexpr float MOST_SAMPLES = 1 << 20;  // past this, the map is next to none of the bin
    const Index length, side, samples, room;
    Tap* taps;
    Taps* bins;

public:
    BinTaps(const RoiAlignJob& job, Index length, Scratch& s)
        : length(length), side(job.side), samples(job.samples), room(samples ? 2 * samples : length),
          taps(s.take<Tap>(side * room)), bins(s.take<Taps>(side)) {}

    const Taps& operator[](Index bin) const { return bins[bin]; }

    void locate(float start, float end) {
        const float size = (end - start) / side, count = samples ? samples : __builtin_ceilf(size);
        for (Index bin = 0; bin < side; bin++) {
            Taps& own = bins[bin] = {taps + bin * room, taps + bin * room};
            const float edge = start + bin * size;
            // Adaptive samples are at most one cell apart, so at least this many lie before the map.
            const float outside = samples ? 0 : most(__builtin_floorf(-edge - 2), 0.0f);
            for (float sample = outside; sample < count && count <= MOST_SAMPLES; sample++) {
                float at = edge + (sample + 0.5f) * size / count;
                if (!samples && at > length) break;
                if (!(at >= -1 && at <= length)) continue;  // also NaN
                at = least<float>(most(at, 0.0f), length - 1);
                const Index low = at;
                own.add(low, (1 - (at - low)) / count);
                own.add(least(low + 1, length - 1), (at - low) / count);
            }
        }
    }
};

struct RoiAlignPlan : RoiAlignJob {
    Index splits;  // of the channels, in the backward pass

    RoiAlignPlan(const RoiAlignJob& job, Index threads)
        : RoiAlignJob(job), splits(least(ceil_div(channels, 16), ceil_div(2 * threads, most<Index>(batch, 1)))) {}

    // Forward, a task is one region. Backward it is some channels of one image, so every sum has a fixed order.
    Index tasks() const { return backward ? batch * splits : count; }
};

struct RoiAlignWorker {
    const RoiAlignPlan job;
    BinTaps down, across;

    RoiAlignWorker(const RoiAlignPlan& job, Scratch& s)
        : job(job), down(job, job.height, s), across(job, job.width, s) {}

    void run(Index task) {
        if (!job.backward) return pool(task);
        auto first_channel = [&](Index split) {
            return least(share(ceil_div(job.channels, 16), job.splits, split) * 16, job.channels);
        };
        for (Index index = 0; index < job.count; index++)
            if (Index(job.regions[5 * index]) == task / job.splits)
                spread(index, first_channel(task % job.splits), first_channel(task % job.splits + 1));
    }

    // Calls body(the region's image, the bin's channels, its rows, its columns).
    template <class Body> INLINE void each_bin(Index index, Body body) {
        const float* region = job.regions + 5 * index;
        auto edge = [&](int which) { return region[which] * float(job.scale) - 0.5f; };
        down.locate(edge(2), edge(4)), across.locate(edge(1), edge(3));
        float* image = job.map + Index(region[0]) * job.height * job.width * job.channels;
        float* bin = job.pooled + index * job.side * job.side * job.channels;
        for (Index y = 0; y < job.side; y++)
            for (Index x = 0; x < job.side; x++, bin += job.channels) body(image, bin, down[y], across[x]);
    }

    void pool(Index index) {
        each_bin(index, [&](const float* image, float* bin, Taps rows, Taps columns) {
            in_groups(ceil_div(job.channels, LANES), GROUP {
                const Index c = first * LANES, left = job.channels - c;
                EACH x[i] = Vec{};
                for (const Tap row : rows)
                    for (const Tap column : columns) {
                        const float* cell = image + (row.cell * job.width + column.cell) * job.channels + c;
                        EACH x[i] += load(cell + i * LANES, left - i * LANES) * (row.weight * column.weight);
                    }
                EACH store(bin + c + i * LANES, x[i], left - i * LANES);
            });
        });
    }

    void spread(Index index, Index first, Index end) {
        each_bin(index, [&](float* image, const float* bin, Taps rows, Taps columns) {
            for (const Tap row : rows)
                for (const Tap column : columns) {
                    float* cell = image + (row.cell * job.width + column.cell) * job.channels + first;
                    each_vector(end - first, [&](Index c, Index n) __attribute__((always_inline)) {
                        store(cell + c, load(cell + c, n) + load(bin + first + c, n) * (row.weight * column.weight), n);
                    });
                }
        });
    }
};
