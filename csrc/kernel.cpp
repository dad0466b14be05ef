// The CPU kernels, compiled once for each instruction set. `swinkit/ops/cpu/kernel.py` is their one caller.
//
// Each entry point takes the threads and a job, and returns 0 on success. Every field of a job is 8 bytes wide, so the
// caller fills one by listing the fields in order.

#include "attention.h"
#include "attention_backward.h"
#include "linear.h"
#include "linear_backward.h"
#include "norm.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

// Asks for huge pages under a fresh buffer: one page fault then does the work of 512.
EXPORT void swinkit_use_huge_pages([[maybe_unused]] char* buffer, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
    const Index skip = -reinterpret_cast<uintptr_t>(buffer) % (2 << 20);
    if (bytes > skip) madvise(buffer + skip, bytes - skip, MADV_HUGEPAGE);
#endif
}
