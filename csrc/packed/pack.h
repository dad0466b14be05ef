// Rounds a layer's weights and lays them out in the order that multiply.h reads them.
#pragma once

#include <type_traits>

#include "formats.h"

namespace packed {

struct PackJob {
    const float *weight, *bias;  // (outputs, inputs); (outputs,) or null
    Layer layer;                 // its data is zeroed
};

// The smallest scale at which the instruction takes these weights exactly. `count` is a multiple of PADDING.
inline float weight_step(const float* weights, Index count) {
    float reach = 0;
#ifdef SUMS_IN_16_BITS
    // A 16-bit sum covers 8 of a group's 16 channels, and an activation is at most 255. So the positive weights among
    // those 8 may add up to 128, and likewise the negative ones. Rounding can add a half to each, which leaves 124.
    typedef float Word __attribute__((vector_size(16), aligned(4)));
    for (const Word* word = (const Word*)weights; word < (const Word*)(weights + count); word += GROUP_WORDS) {
        Word up{}, down{};
        for (Index i = 0; i < GROUP_WORDS; i++) up += most(word[i], Word{}), down += most(-word[i], Word{});
        reach = most(reach, most(most(up[0] + up[1], up[2] + up[3]), most(down[0] + down[1], down[2] + down[3])));
    }
    return reach / 124;
#else
    Vec magnitudes{};
    for (Index c = 0; c < count; c += LANES) magnitudes = most(magnitudes, most(load(weights + c), -load(weights + c)));
    reach = largest(magnitudes);
    return reach / 127;
#endif
}

struct PackWorker {
    const PackJob& job;
    char *floats, *encoded;  // one output channel's chunk, before and after rounding

    PackWorker(const PackJob& job, Scratch& scratch)
        : job(job), floats(scratch.take_bytes(Fp32::ROW)), encoded(scratch.take_bytes(Fp32::ROW)) {}

    void run(Index panel) {
        const Layer& layer = job.layer;
        with_format(layer.precision, [&]<class F>(F) {
            for (Index chunk = 0; chunk < layer.chunks(); chunk++)
                for (Index lane = 0; lane < least<Index>(PANEL, layer.outputs - panel * PANEL); lane++)
                    pack<F>(chunk, panel, lane);
        });
    }

    template <class F> void pack(Index chunk, Index panel, Index lane) {
        const Layer& layer = job.layer;
        const Index output = panel * PANEL + lane, count = layer.channels(chunk);
        const Rows weights{const_cast<float*>(job.weight) + output * layer.inputs + chunk * CHUNK, 0};
        auto* header = reinterpret_cast<PanelHeader*>(layer.data + layer.offset<F>(chunk, panel));
        header->bias[lane] = job.bias && chunk == 0 ? job.bias[output] : 0;
        if constexpr (std::is_same_v<F, Int8>) {
            each_padded_vector<F>(weights.data, count, [&](Index c, Vec v) { store((float*)floats + c, v); });
            round_to_bytes(round_up(count, PADDING<F>), header->step[lane], header->sum[lane]);
        } else {
            F::encode(weights, 1, count, encoded);
        }
        for (Index word = 0, words = layer.words<F>(chunk); word < words; word++)
            memcpy(reinterpret_cast<int32_t*>(header + 1) + word * PANEL + lane, encoded + 4 * word, 4);
    }

    // Weights that are not finite make the sum NaN, and so the channel's outputs.
    void round_to_bytes(Index count, float& step, float& total) {
        const float* weights = reinterpret_cast<float*>(floats);
        step = most(weight_step(weights, count), 1e-30f);
        Vec totals{};
        for (Index c = 0; c < count; c += LANES) {
            const Vec rounded = load(weights + c) / step + Int8::ROUNDER;
            store_low_bytes(encoded + c, (Bits)rounded);
            totals += rounded - Int8::ROUNDER;
        }
        total = sum(totals);
    }
};

}  // namespace packed
