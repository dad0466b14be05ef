// The multiply-adds a second that each precision's instructions reach with every operand in a register.
// `cpu.py` compiles this for the processor at hand, and runs it with a number of threads.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "../csrc/packed/dot.h"

constexpr int SUMS = REGISTERS * 5 / 8;
constexpr long STEPS = 1'000'000;

// Hides a value from the compiler, so that it cannot reuse a product.
template <class T> INLINE T opaque(T value) {
#ifdef __x86_64__
    asm volatile("" : "+v"(value));
#else
    asm volatile("" : "+w"(value));
#endif
    return value;
}

// One call of `step` does `channels` multiply-adds in each lane.
template <class Sum, class Step> void report(const char* name, int channels, int threads, Step step) {
    auto loop = [&] {
        Sum sums[SUMS] = {};
        Bits a = opaque(Bits{}), w = opaque(Bits{});
        for (long i = 0; i < STEPS; i++) UNROLL for (Sum& sum : sums) sum = opaque(step(sum, a, w));
    };
    double best = 0;
    for (int round = 0; round < 40; round++) {
        const auto start = std::chrono::steady_clock::now();
        std::vector<std::thread> team;
        for (int i = 0; i < threads; i++) team.emplace_back(loop);
        for (std::thread& thread : team) thread.join();
        const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
        best = most(best, 1.0 * threads * STEPS * SUMS * LANES * channels / seconds.count());
    }
    printf("%s %.0f\n", name, best);
}

int main(int, char** arguments) {
    const int threads = atoi(arguments[1]);
    report<Vec>("fp32", 1, threads, [](Vec sum, Bits& a, Bits w) { return sum + (Vec)(a = opaque(a)) * (Vec)w; });
#ifdef HAS_BF16
    report<Vec>("bf16", 2, threads, [](Vec sum, Bits& a, Bits w) { return dot_bfloat16(sum, a, w); });
#endif
#ifdef SUMS_IN_16_BITS
    report<Bits>("int8", 16, threads, [](Bits sum, Bits& a, Bits w) {
        Shorts narrow = dot_byte_pairs(a = opaque(a), w);
        UNROLL for (int word = 1; word < 4; word++) narrow = opaque(narrow + dot_byte_pairs(a = opaque(a), w));
        return sum + widen(narrow);
    });
#else
    report<Bits>("int8", 4, threads, [](Bits sum, Bits& a, Bits w) { return dot_bytes(sum, a = opaque(a), w); });
#endif
}
