// Work runs on torch's own threads, through the address of its `torch_parallel_for`, so nothing is linked.
#pragma once

#include <atomic>
#include <cstdlib>

#include "simd.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

// Python declares each struct again, in swinkit/ops/cpu/structs.py, and checks these sizes when it opens the library.
#define EXPORT_SIZE(Struct) EXPORT const Index swinkit_sizeof_##Struct = sizeof(Struct)

// The head of an entry point. It runs `job` on `threads`, and returns 0 on success.
#define ENTRY(name, Job) \
    EXPORT_SIZE(Job);    \
    EXPORT int swinkit_##name(const Threads* threads, const Job* job)

struct Threads {
    int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void*), void*);
    Index count;
};

// Hands out one thread's scratch memory in pieces that start on cache lines. With no memory it only measures.
struct Scratch {
    float* memory = nullptr;
    Index used = 0;

    template <class T = float> T* take(Index count) {
        float* piece = memory ? memory + used : nullptr;
        const Index floats = count * Index(sizeof(T) / sizeof(float));
        used += round_up(floats, 16);
#ifdef __SANITIZE_ADDRESS__
        used += 16;  // a gap, so that the sanitiser sees one piece run into the next
        if (piece) ASAN_POISON_MEMORY_REGION(piece + floats, (memory + used - piece - floats) * sizeof(float));
#endif
        return reinterpret_cast<T*>(piece);
    }

    char* take_bytes(Index count) { return reinterpret_cast<char*>(take(ceil_div(count, 4))); }
};

// The calling thread's scratch. It is kept, because touching fresh pages costs as much as the arithmetic on them.
inline float* thread_memory(Index floats) {
    static thread_local struct Held {
        float* memory = nullptr;
        Index size = 0;
        ~Held() { free(memory); }
    } held;
#ifdef __SANITIZE_ADDRESS__
    held.size = 0;  // fresh memory, without the last job's gaps
#endif
    if (floats + 16 > held.size) {
        free(held.memory);
        held.memory = static_cast<float*>(aligned_alloc(64, (floats ? floats : 16) * sizeof(float)));
        held.size = held.memory ? floats + 16 : 0;
    }
    return held.memory;
}

// Each thread makes one Worker(job, scratch) and calls its run(task) until no task is left. Returns 0 on success.
template <class Worker, class Job> int run_tasks(const Threads& threads, const Job& job, Index tasks) {
    Scratch measure;
    Worker{job, measure};
    struct Shared {
        const Job& job;
        Index tasks, floats;
        std::atomic<Index> next{0};
    } shared{job, tasks, measure.used};

    auto work = [](int64_t, int64_t, void* context) {
        Shared& shared = *static_cast<Shared*>(context);
        Scratch scratch{thread_memory(shared.floats)};
        if (!scratch.memory) return;
        Worker worker{shared.job, scratch};
        for (Index task; (task = shared.next++) < shared.tasks;) worker.run(task);
    };
    return threads.parallel_for(0, least(threads.count, tasks), 1, work, &shared) != 0 || shared.next < tasks;
}

// The start of part `index` when `total` things are shared evenly among `parts`.
INLINE Index share(Index total, Index parts, Index index) { return total * index / parts; }
