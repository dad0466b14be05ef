// Opens a build of the kernel that Python cannot, and calls it as `RemoteKernel` in tests/kernel_builds.py asks.
//
// A request is 8-byte numbers and blobs: the function's name; the memory regions, each as its address in Python,
// whether it holds structs, and its bytes; then the arguments. The reply is the result, and every region's bytes.

#include <dlfcn.h>
#include <sanitizer/asan_interface.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>
#include <vector>

static void receive(void* to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

static int64_t number() {
    int64_t value;
    receive(&value, 8);
    return value;
}

static int32_t parallel_for(int64_t begin, int64_t end, int64_t, void (*run)(int64_t, int64_t, void*), void* context) {
    std::vector<std::jthread> threads;
    for (int64_t i = begin; i < end; i++) threads.emplace_back(run, i, i + 1, context);
    return 0;
}

int main(int, char** arguments) {
    void* library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;
    for (;;) {
        std::string name(number(), 0);
        receive(name.data(), name.size());

        struct Region {
            int64_t *data, holds_structs, bytes;
        };
        std::vector<Region> regions(number());
        std::map<int64_t, int64_t> moved{{INT64_MIN, reinterpret_cast<int64_t>(parallel_for)}};
        for (Region& region : regions) {
            const int64_t address = number();
            region.holds_structs = number(), region.bytes = number();
            if (posix_memalign(reinterpret_cast<void**>(&region.data), 64, region.bytes)) return 1;
            receive(region.data, region.bytes);
            moved[address] = reinterpret_cast<int64_t>(region.data);
        }
        auto relocated = [&](int64_t word) { return moved.count(word) ? moved[word] : word; };
        for (Region& region : regions)
            for (int64_t i = 0; region.holds_structs && i < region.bytes / 8; i++)
                region.data[i] = relocated(region.data[i]);

        int64_t words[4];
        for (int64_t& word : words) word = relocated(number());
        auto function = reinterpret_cast<int64_t (*)(int64_t, int64_t, int64_t, int64_t)>(dlsym(library, name.c_str()));
        const int64_t result = function(words[0], words[1], words[2], words[3]);

        fwrite(&result, 8, 1, stdout);
        for (Region& region : regions) {
            ASAN_UNPOISON_MEMORY_REGION(region.data, region.bytes);  // the kernel marks the gaps in a workspace
            fwrite(region.data, 1, region.bytes, stdout);
            free(region.data);
        }
        fflush(stdout);
    }
}
