// Asks the processor, and the operating system, which instructions can run here.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// `Feature` in swinkit/ops/cpu/builds.py has the same values.
enum Feature { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4, AVX512_VNNI = 8, AVX512_BF16 = 16, AMX_BF16 = 32, NEON_DOT = 64 };

// Linux stops a process that uses AMX's registers without having asked for them.
inline bool may_use_tiles() {
#if defined(__x86_64__) && defined(__linux__)
    constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

inline int64_t cpu_features() {
#if defined(__x86_64__)
    struct Leaf {
        unsigned a = 0, b = 0, c = 0, d = 0;
        Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
    };
    auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
    const Leaf basic(1, 0), extended(7, 0), newer(7, 1);
    if (!has(basic.c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 0;
    unsigned saved, high;  // the registers that the operating system saves
    asm("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    if (!has(saved, 0x6) || !has(extended.b, bit_AVX2)) return 0;
    // Older compilers have no names for the newer bits.
    const int features = AVX2 | (has(newer.a, 1 << 4) ? AVX_VNNI : 0);
    const unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    if (!has(saved, 0xe0) || !has(extended.b, avx512)) return features;
    const unsigned amx = 1 << 22 | 1 << 24 | 1 << 25;  // bf16, the tiles and int8, which have always come together
    return features | AVX512 | (has(extended.c, 1 << 11) ? AVX512_VNNI : 0) | (has(newer.a, 1 << 5) ? AVX512_BF16 : 0) |
           (has(extended.d, amx) && has(saved, 3 << 17) && may_use_tiles() ? AMX_BF16 : 0);
#elif defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? NEON_DOT : 0;
#elif defined(__aarch64__) && defined(__APPLE__)
    return NEON_DOT;  // every Arm Mac has it
#else
    return 0;
#endif
}
