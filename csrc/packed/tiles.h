// The matrix product on Intel's AMX, which has eight registers of 16 rows of 16 words, called tiles.
//
// Tiles 0 to 3 hold a square of sums, 4 and 5 the words of 32 tokens, and 6 and 7 those of 32 output channels. The
// words lie as they do for the dot products of dot.h.
#pragma once

#include <type_traits>

#include "formats.h"

#ifdef HAS_TILES
namespace packed {

constexpr Index TILE_SIDE = 16;

struct alignas(64) TileShapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileShapes TILE_SHAPES;

// The tiles can be used while this lives. It leaves no state behind, since torch uses them on the same threads.
struct TileSetup {
    TileSetup() { _tile_loadconfig(&TILE_SHAPES); }
    ~TileSetup() { _tile_release(); }
};

// These are macros because a tile's number must be a literal.
#define EACH_SUM_TILE(ACTION)            \
    ACTION(0);                           \
    if constexpr (V > 1) { ACTION(1); }  \
    if constexpr (R > 1) { ACTION(2); }  \
    if constexpr (R > 1 && V > 1) { ACTION(3); }
#define START_SUMS(tile)                                    \
    if (add) _tile_loadd(tile, sums_of(tile), sums_stride); \
    else _tile_zero(tile)
#define STORE_SUMS(tile) _tile_stored(tile, sums_of(tile), sums_stride)
#define ADD_PRODUCT(sums, a, w)                                      \
    if constexpr (std::is_same_v<F, Int8>) _tile_dpbusd(sums, a, w); \
    else _tile_dpbf16ps(sums, a, w)

// sums (+)= R tiles of tokens times V tiles of output channels. Strides are in bytes.
template <class F, int R, int V, class Prefetch>
INLINE void multiply_tiles(const char* tokens, const char* const (&weights)[2], Index weights_stride, Index words,
                           void* sums, Index sums_stride, bool add, Prefetch prefetch) {
    auto sums_of = [=](int tile) { return (char*)sums + (tile / 2 * sums_stride + tile % 2 * 4) * TILE_SIDE; };
    asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory
    EACH_SUM_TILE(START_SUMS)
    for (Index word = 0; word < words; word += TILE_SIDE) {
        _tile_loadd(4, tokens + 4 * word, F::ROW);
        _tile_loadd(6, weights[0] + word * weights_stride, weights_stride);
        ADD_PRODUCT(0, 4, 6);
        if constexpr (V > 1) {
            _tile_loadd(7, weights[1] + word * weights_stride, weights_stride);
            ADD_PRODUCT(1, 4, 7);
        }
        if constexpr (R > 1) {
            _tile_loadd(5, tokens + TILE_SIDE * F::ROW + 4 * word, F::ROW);
            ADD_PRODUCT(2, 5, 6);
        }
        if constexpr (R > 1 && V > 1) { ADD_PRODUCT(3, 5, 7); }
        prefetch();
    }
    EACH_SUM_TILE(STORE_SUMS)
}

}  // namespace packed
#endif
