// The fp32 kernels that read a model's own weights, forward and backward. `swinkit/ops/cpu/` calls them.

#include "attention.h"
#include "attention_backward.h"
#include "cpu_features.h"
#include "linear.h"
#include "norm.h"
#include "roi_align.h"
#include "training/gemm.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

EXPORT_SIZE(Threads);

EXPORT Index swinkit_cpu_features() { return cpu_features(); }

// Asks for huge pages under a fresh buffer: one page fault then does the work of 512.
EXPORT void swinkit_use_huge_pages([[maybe_unused]] char* buffer, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
    const Index skip = -reinterpret_cast<uintptr_t>(buffer) % (2 << 20);
    if (bytes > skip) madvise(buffer + skip, bytes - skip, MADV_HUGEPAGE);
#endif
}

ENTRY(norm, NormJob) {
    return run_tasks<NormWorker>(*threads, *job, ceil_div(job->tokens, NORM_ROWS));
}

ENTRY(norm_backward, NormBackwardJob) {
    return run_tasks<NormBackwardWorker>(*threads, *job, job->parts);
}

ENTRY(linear, LinearJob) {
    const Tiling tiles(job->tokens, threads->count);
    const Index wanted = tiles.count % threads->count ? ceil_div(4 * threads->count, tiles.count) : 1;
    const Index splits = least(wanted, ceil_div(job->layer.outputs, LinearWorker::UNIT));
    return run_tasks<LinearWorker>(*threads, LinearPlan{*job, tiles, splits}, tiles.count * splits);
}

ENTRY(mlp, MlpJob) {
    const Tiling tiles(job->tokens, threads->count);
    return run_tasks<MlpWorker>(*threads, MlpPlan{*job, tiles}, tiles.count);
}

// Whether there are enough tiles to keep every thread busy with whole MLPs. If not, two linear calls are faster.
EXPORT Index swinkit_mlp_suits(Index tokens, Index threads) { return Tiling(tokens, threads).parts == threads; }

using training::GemmJob;
ENTRY(gemm, GemmJob) { return training::run_gemm<packed::Fp32>(*threads, *job); }

ENTRY(attention, AttentionJob) {
    return run_tasks<AttentionWorker>(*threads, *job, job->runs * job->heads);
}

ENTRY(attention_backward, AttentionBackwardJob) {
    return run_tasks<AttentionBackwardWorker>(*threads, *job, job->forward.runs * job->forward.heads);
}

ENTRY(roi_align, RoiAlignJob) {
    const RoiAlignPlan plan(*job, threads->count);
    return run_tasks<RoiAlignWorker>(*threads, plan, plan.tasks());
}
