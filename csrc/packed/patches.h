// A linear layer over each patch of a map: patch embedding, patch merging, a convolution, or a plain linear layer.
#pragma once

#include "rows.h"

namespace packed {

// A patch's values are in the order (planes, rows, columns, channels). Outside the map they are zero.
struct PatchesJob {
    const float* x;  // (batch, planes, height, width, channels): NCHW has one channel, and NHWC has one plane
    Index batch, planes, height, width, channels;
    Index side, stride, margin;  // of a patch; the first one starts `margin` above and left of the map
    Index rows, columns;         // of patches
    Norm norm_before, norm_after;
    Layer layer;
    Index relu;
    float* out;  // (batch, rows, columns, outputs)
};

struct PatchesPlan : PatchesJob {
    static constexpr Index TILE = 96;
    Index tokens, tiles, splits;  // a task is one of `splits` ranges of output channels, for one tile

    PatchesPlan(const PatchesJob& job, Index threads) : PatchesJob(job), tokens(batch * rows * columns) {
        tiles = most(ceil_div(tokens, TILE), least(threads, ceil_div(tokens, 4 * ROWS)));
        if (tiles > threads) tiles = least(round_up(tiles, threads), tokens);
        splits = norm_after.weight ? 1 : least(ceil_div(threads, tiles), layer.panels());
    }
};

struct PatchesWorker {
    const PatchesPlan& job;
    Rows gathered;
    Operand input;

    PatchesWorker(const PatchesPlan& job, Scratch& s)
        : job(job), gathered{s.take(ENCODED_AT_ONCE * job.layer.inputs), job.layer.inputs},
          input{s.take_bytes(Operand::bytes(job.layer, job.TILE)), job.TILE} {}

    void run(Index task) {
        const Layer& layer = job.layer;
        const Range tile = part(job.tokens, job.tiles, task / job.splits);
        for (Index r = 0; r < tile.count; r += ENCODED_AT_ONCE) {
            const Index few = least(ENCODED_AT_ONCE, tile.count - r);
            for (Index i = 0; i < few; i++) gather(tile.first + r + i, gathered[i]);
            if (job.norm_before.weight) normalize<false>(gathered, few, layer.inputs, job.norm_before, gathered);
            encode(layer, gathered, {r, few}, {0, layer.inputs}, input);
        }
        const Range panels = part(layer.panels(), job.splits, task % job.splits);
        const Index first = panels.first * PANEL, width = least(panels.count * PANEL, layer.outputs - first);
        const Rows out = Rows{job.out, layer.outputs}.from(tile.first, first);
        multiply(layer, input, {0, tile.count}, {first, width}, out, false);
        for (Index r = 0; job.norm_after.weight && r < tile.count; r += ENCODED_AT_ONCE)
            normalize<false>(out.from(r), least(ENCODED_AT_ONCE, tile.count - r), width, job.norm_after, out.from(r));
        for (Index r = 0; job.relu && r < tile.count; r++)
            each_vector(width, [&](Index c, Index n) { store(out[r] + c, most(Vec{}, load(out[r] + c, n)), n); });
    }

    void gather(Index token, float* to) const {
        const Index image = token / (job.rows * job.columns), run = job.side * job.channels;
        const Index top = token / job.columns % job.rows * job.stride - job.margin;
        const Index left = token % job.columns * job.stride - job.margin;
        const Index begin = most<Index>(left, 0), end = least(left + job.side, job.width);
        if (top < 0 || top + job.side > job.height || end - begin < job.side)
            memset(to, 0, job.layer.inputs * sizeof(float));
        for (Index plane = image * job.planes; plane < (image + 1) * job.planes; plane++)
            for (Index y = top; y < top + job.side; y++, to += run)
                if (y >= 0 && y < job.height && end > begin)
                    copy(job.x + ((plane * job.height + y) * job.width + begin) * job.channels,
                         (end - begin) * job.channels, to + (begin - left) * job.channels);
    }

    // A Swin's stem has runs of four floats, for which a call would cost more than the copy.
    static INLINE void copy(const float* from, Index count, float* to) {
        if (count == 4) memcpy(to, from, 4 * sizeof(float));
        else memcpy(to, from, count * sizeof(float));
    }
};

}  // namespace packed
