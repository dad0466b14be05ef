// The matrix product over packed weights. Output channels are the lanes, and each token's words are broadcast.
#pragma once

#include <type_traits>

#include "formats.h"
#include "tiles.h"

namespace packed {

INLINE Bits load_words(const char* from) { return *reinterpret_cast<const Bits*>(from); }

INLINE Bits broadcast_word(const char* from) {
    int32_t word;
    memcpy(&word, from, 4);
    return word + Bits{};
}

// Calls step(word, r, v, activations, weights) for one group of words of R tokens and V vectors of output channels.
template <class F, int R, int V, class Step> INLINE void each_product(const char* a, const char* w, Step step) {
    UNROLL for (int word = 0; word < GROUP_WORDS; word++) {
        Bits weights[V];
        UNROLL for (int v = 0; v < V; v++) weights[v] = load_words(w + 4 * (word * PANEL + v * LANES));
        UNROLL for (int r = 0; r < R; r++) {
            const Bits activations = broadcast_word(a + r * F::ROW + 4 * word);
            UNROLL for (int v = 0; v < V; v++) step(word, r, v, activations, weights[v]);
        }
    }
}

template <class F, int R, int V> INLINE void add_group(typename F::Sum (&sums)[R][V], const char* a, const char* w) {
#ifdef SUMS_IN_16_BITS
    if constexpr (std::is_same_v<F, Int8>) {
        Shorts narrow[R][V];
        each_product<F, R, V>(a, w, [&](int word, int r, int v, Bits x, Bits y) __attribute__((always_inline)) {
            narrow[r][v] = word == 0 ? dot_byte_pairs(x, y) : narrow[r][v] + dot_byte_pairs(x, y);
            keep_in_register(narrow[r][v]);
        });
        asm volatile("" : "+m"(sums));  // the 32-bit sums live in memory, since the 16-bit ones fill the registers
        EACH_SUM sums[r][v] += widen(narrow[r][v]);
    } else
#endif
        each_product<F, R, V>(a, w, [&](int, int r, int v, Bits x, Bits y) __attribute__((always_inline)) {
            sums[r][v] = F::dot(sums[r][v], x, y);
        });
}

constexpr Index GROUP_BYTES = GROUP_WORDS * PANEL * 4;
constexpr Index PREFETCHED = GROUP_BYTES > 256 ? 128 : 64;  // bytes for each group: a few blocks fetch the next panel

// One token's sums as floats, with the bias. `lane` is the first one's place in its panel.
template <class F> INLINE Vec finish(typename F::Sum sums, char* token, const char* panel, Index lane) {
    const PanelHeader& header = *reinterpret_cast<const PanelHeader*>(panel);
    if constexpr (std::is_same_v<F, Int8>) {
        const Int8::Scale scale = Int8::scale(token);
        const Vec exact = __builtin_convertvector(sums, Vec) - scale.zero * load(header.sum + lane);
        return load(header.bias + lane) + exact * (scale.step * load(header.step + lane));
    } else {
        return load(header.bias + lane) + sums;
    }
}

// out (+)= one chunk of R tokens times one panel. It prefetches weights from `ahead` on.
template <class F, int R, int V>
__attribute__((noinline)) void multiply_block(char* tokens, const char* panel, Index groups, Rows out, bool add,
                                              const char* ahead) {
    typename F::Sum sums[R][V];
    EACH_SUM sums[r][v] = typename F::Sum{};
    const char *a = tokens, *w = panel + sizeof(PanelHeader);
    for (Index group = 0; group < groups; group++, a += 4 * GROUP_WORDS, w += GROUP_BYTES, ahead += PREFETCHED) {
        UNROLL for (int byte = 0; byte < PREFETCHED; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
        add_group<F>(sums, a, w);
    }
    Vec y[R][V];
    EACH_SUM y[r][v] = finish<F>(sums[r][v], tokens + r * F::ROW, panel, v * LANES);
    if (add) EACH_SUM y[r][v] += load(out[r] + v * LANES);
    EACH_SUM store(out[r] + v * LANES, y[r][v]);
}

struct Range {
    Index first, count;
};

template <class F> void multiply(const Layer& layer, Operand x, Range rows, Range columns, Rows out, bool add) {
    const Index blocks = ceil_div(rows.count, ROWS), fewest = rows.count / blocks, longer = rows.count % blocks;
    for (Index chunk = 0; chunk < layer.chunks(); chunk++, add = true) {
        const Index groups = layer.words<F>(chunk) / GROUP_WORDS, panel_bytes = layer.panel_bytes<F>(chunk);
        const char* panel = layer.data + layer.offset<F>(chunk, columns.first / PANEL);
        for (Index column = 0; column < columns.count; column += PANEL, panel += panel_bytes) {
            const Index width = least<Index>(PANEL, columns.count - column), vectors = ceil_div(width, LANES);
            const char* next = panel + panel_bytes;
            if (column + PANEL >= columns.count && chunk + 1 < layer.chunks())
                next = layer.data + layer.offset<F>(chunk + 1, columns.first / PANEL);
            for (Index block = 0, row = 0; block < blocks; block++) {
                const Index count = fewest + (block < longer);
                char* tokens = x.at<F>(chunk, rows.first + row);
                const char* ahead = next + least(block * groups * PREFETCHED, panel_bytes);
                const Rows to = out.from(row, column);
                float spare[ROWS][PANEL];  // for a last vector that the row has no room for
                const bool whole = width % LANES == 0;
                const Rows written = whole ? to : Rows{spare[0], PANEL};
                with_shape(count, vectors, [&]<int R, int V>() __attribute__((always_inline)) {
                    multiply_block<F, R, V>(tokens, panel, groups, written, add && whole, ahead);
                });
                for (Index r = 0; !whole && r < count; r++)
                    for (Index c = 0; c < width; c++) to[r][c] = spare[r][c] + (add ? to[r][c] : 0);
                row += count;
            }
        }
    }
}

#ifdef HAS_TILES
template <class F>
void multiply_on_tiles(const Layer& layer, Operand x, Range rows, Range columns, Rows out, bool add) {
    constexpr Index SIDE = 2 * TILE_SIDE;
    const Index lines = ceil_div(SIDE, ceil_div(rows.count, SIDE));  // so the rows together prefetch SIDE columns
    const TileSetup setup;
    for (Index chunk = 0; chunk < layer.chunks(); chunk++, add = true) {
        const Index words = layer.words<F>(chunk);
        auto panel_of = [&](Index chunk, Index column) {
            return layer.data + layer.offset<F>(chunk, (columns.first + column) / PANEL);
        };
        for (Index column = 0; column < columns.count; column += SIDE) {
            const char *panels[2], *weights[2];
            for (Index v = 0, c = column; v < 2; v++, c += LANES) {
                panels[v] = panel_of(chunk, c);
                weights[v] = panels[v] + sizeof(PanelHeader) + 4 * (c % PANEL);
            }
            const bool wraps = column + 2 * SIDE >= columns.count && chunk + 1 < layer.chunks();
            const Index later = most<Index>(column + 2 * SIDE - wraps * columns.count, 0);
            const char* ahead = panel_of(chunk + wraps, 0) + later * layer.panel_bytes<F>(chunk + wraps) / PANEL;
            for (Index row = 0; row < rows.count; row += SIDE) {
                const Index height = least(SIDE, rows.count - row), width = least(SIDE, columns.count - column);
                char* tokens = x.at<F>(chunk, rows.first + row);
                typename F::Sum sums[SIDE][2];
                with_shape<2, 2>(ceil_div(height, TILE_SIDE), ceil_div(width, LANES), [&]<int R, int V>() {
                    multiply_tiles<F, R, V>(tokens, weights, 4 * PANEL, words, sums, sizeof(sums[0]), false, [&] {
                        for (Index line = 0; line < lines; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
                    });
                });
                each_vector(width, [&](Index c, Index n) __attribute__((always_inline)) {
                    const char* panel = panels[c / LANES];
                    const Index lane = (column + c) % PANEL;
                    for (Index r = 0; r < height; r++) {
                        float* to = out[row + r] + column + c;
                        const Vec y = finish<F>(sums[r][c / LANES], tokens + r * F::ROW, panel, lane);
                        store(to, add ? y + load(to, n) : y, n);
                    }
                });
            }
        }
    }
}
#endif

// out (+)= some tokens times some output channels, which start on a panel. `out` starts at the first of each.
inline void multiply(const Layer& layer, Operand x, Range rows, Range columns, Rows out, bool add) {
    with_format(layer.precision, [&]<class F>(F) {
#ifdef HAS_TILES
        if constexpr (!std::is_same_v<F, Fp32>) multiply_on_tiles<F>(layer, x, rows, columns, out, add);
        else
#endif
            multiply<F>(layer, x, rows, columns, out, add);
    });
}

// Stores some channels of some tokens in the layer's format. The channels start on a chunk, and `x` at the first.
inline void encode(const Layer& layer, Rows x, Range rows, Range channels, Operand to) {
    with_format(layer.precision, [&]<class F>(F) {
        for (Index row = 0; row < rows.count; row += ENCODED_AT_ONCE)
            for (Index c = 0; c < channels.count; c += CHUNK)
                F::encode(x.from(row, c), least(ENCODED_AT_ONCE, rows.count - row), least(CHUNK, channels.count - c),
                          to.at<F>((channels.first + c) / CHUNK, rows.first + row));
    });
}

}  // namespace packed
