// Threads that go through a sequence of steps together, inside one parallel region.
#pragma once

#include <sched.h>

#include "../threads.h"

namespace packed {

// Both counters run on from one step to the next.
struct Progress {
    alignas(64) std::atomic<Index> claimed{0};
    alignas(64) std::atomic<Index> finished{0};
};

// One thread's view of its team. Every member calls `each` with the same counts in the same order.
//
// A member waits only for tasks that a running thread has claimed, never for a thread to arrive. So the work is done
// however few of the threads start, and whenever they do.
class Team {
    Progress* progress = nullptr;
    Index start = 0;  // of the current step, in tasks

public:
    Index size = 1;

    Team() = default;  // one thread alone
    Team(Progress& progress, Index size) : progress(&progress), size(size) {}

    // Shares body(0) to body(count - 1) among the members, and returns when all are done.
    template <class Body> INLINE void each(Index count, Body body) {
        for (Index task = -1; (task = progress ? claim(count, task >= 0) : task + 1) < count;) body(task);
    }

private:
    // The next task of this step, or `count` once the step is complete.
    Index claim(Index count, bool finished_one) {
        if (finished_one) progress->finished.fetch_add(1, std::memory_order_release);
        const Index end = start + count;
        for (Index task = progress->claimed.load(std::memory_order_relaxed); task < end;)
            if (progress->claimed.compare_exchange_weak(task, task + 1, std::memory_order_relaxed)) return task - start;
        for (int spins = 0; progress->finished.load(std::memory_order_acquire) < end; spins = least(spins + 1, 1000)) {
#ifdef __x86_64__
            __builtin_ia32_pause();
#endif
            if (spins == 1000) sched_yield();  // the thread that we wait for may need this core
        }
        start = end;
        return count;
    }
};

}  // namespace packed
