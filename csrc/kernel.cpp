// The fp32 kernels that read a model's own weights, forward and backward. `swinkit/ops/cpu/kernel.py` calls them.

#include "attention.h"
#include "attention_backward.h"
#include "cpu_features.h"
#include "linear.h"
#include "linear_backward.h"
#include "norm.h"
#include "roi_align.h"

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
    const Index tiles = count_tiles(job->tokens, threads->count);
    const Index wanted = tiles % threads->count ? ceil_div(4 * threads->count, tiles) : 1;
    const Index splits = least(wanted, ceil_div(job->layer.outputs, LinearWorker::UNIT));
    return run_tasks<LinearWorker>(*threads, LinearPlan{*job, tiles, splits}, tiles * splits);
}

ENTRY(mlp, MlpJob) {
    const Index tiles = count_tiles(job->tokens, threads->count);
    return run_tasks<MlpWorker>(*threads, MlpPlan{*job, tiles}, tiles);
}

// Whether there are enough tiles to keep every thread busy with whole MLPs. If not, two linear calls are faster.
EXPORT Index swinkit_mlp_suits(Index tokens, Index threads) { return count_tiles(tokens, threads) % threads == 0; }

ENTRY(transpose, TransposeJob) {
    return run_tasks<TransposeWorker>(*threads, *job, ceil_div(job->rows, TransposeWorker::BAND));
}

// How many parts to cut the tokens into, so that every thread has several blocks.
EXPORT Index swinkit_weight_grad_parts(Index tokens, Index outputs, Index inputs, Index threads) {
    const Index blocks = WeightGradWorker::blocks(outputs) * WeightGradWorker::blocks(inputs);
    return blocks % threads ? least(ceil_div(4 * threads, blocks), ceil_div(tokens, WeightGradWorker::STEP)) : 1;
}

ENTRY(weight_grad, WeightGradJob) {
    const Index blocks = WeightGradWorker::blocks(job->outputs) * WeightGradWorker::blocks(job->inputs);
    return run_tasks<WeightGradWorker>(*threads, *job, blocks * job->parts);
}

ENTRY(attention, AttentionJob) {
    return run_tasks<AttentionWorker>(*threads, *job, job->runs * job->heads);
}

ENTRY(attention_backward, AttentionBackwardJob) {
    return run_tasks<AttentionBackwardWorker>(*threads, *job, job->forward.runs * job->forward.heads);
}

ENTRY(roi_align, RoiAlignJob) { return run_tasks<RoiAlignWorker>(*threads, *job, job->count); }
