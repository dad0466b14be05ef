// Inference on packed weights, compiled once for each instruction set. `swinkit/ops/cpu/packed.py` is the one caller.

#include "packed/blocks.h"
#include "packed/pack.h"
#include "packed/patches.h"
#include "packed/upsampled_taps.h"
#include "training/gemm.h"

using namespace packed;

EXPORT_SIZE(Block);

EXPORT Index swinkit_packed_bytes(const Layer* layer) { return layer->bytes(); }

ENTRY(pack, PackJob) { return run_tasks<PackWorker>(*threads, *job, job->layer.panels()); }

ENTRY(patches, PatchesJob) {
    const PatchesPlan plan(*job, threads->count);
    return run_tasks<PatchesWorker>(*threads, plan, plan.tiles * plan.splits);
}

ENTRY(upsampled_taps, UpsampledTapsJob) {
    return run_tasks<UpsampledTapsWorker>(*threads, *job, job->batch * job->height);
}

ENTRY(global_attention, GlobalAttentionJob) {
    Scratch measure;
    const Index tasks = GlobalAttentionWorker(*job, measure).attention.tasks(job->batch);
    return run_tasks<GlobalAttentionWorker>(*threads, *job, tasks);
}

EXPORT Index swinkit_blocks_workspace(const BlocksJob* job, Index threads) {
    return BlocksPlan(*job, threads).workspace_floats();
}

// Each task is a place in the team.
ENTRY(blocks, BlocksJob) { return run_tasks<BlocksWorker>(*threads, BlocksPlan(*job, threads->count), threads->count); }

// Training's bf16 product needs the same instructions, so it is compiled here. kernel.cpp has the fp32 one.
#ifdef HAS_BF16
EXPORT int swinkit_gemm_bf16(const Threads* threads, const training::GemmJob* job) {
#ifdef HAS_TILES
    return training::run_gemm<Bf16, training::InTiles>(*threads, *job);
#else
    return training::run_gemm<Bf16>(*threads, *job);
#endif
}
#endif
