// Which tokens share a window. Padding, rolling and cutting into windows are arithmetic on indices.
#pragma once

#include "threads.h"

// As in swinkit/ops/contract.py.
struct Window {
    Index height, width, down, right, keep_shift, shift_first;
    double mask;

    Index area() const { return height * width; }
    Index table_height() const { return 2 * height - 1; }
    Index table_width() const { return 2 * width - 1; }
    Index table_rows() const { return table_height() * table_width(); }
    Index count_in(Index rows, Index columns) const { return ceil_div(rows, height) * ceil_div(columns, width); }
};

// One axis of the map. A place is counted along the padded and rolled map.
struct Axis {
    Index length, windows, padded, shift, shift_first;

    Axis(Index length, Index side, Index shift, const Window& window)
        : length(length), windows(ceil_div(length, side)), padded(windows * side),
          shift(window.keep_shift || length > side ? shift : 0), shift_first(window.shift_first) {}

    bool is_past_seam(Index place) const { return place + shift >= padded; }

    // The row or column of the map that lies at a place; `length` or more for padding.
    Index source(Index place) const {
        if (shift_first) return place < length ? (place + shift) % length : length;
        return place + shift - (is_past_seam(place) ? padded : 0);
    }
};

struct WindowFinder {
    const Window window;
    const Axis rows, columns;
    Index* token;         // where each of the window's tokens lies in the map; -1 for padding
    float* region;        // tokens attend to each other where this is equal
    bool masked = false;  // whether the window has several regions

    WindowFinder(const Window& window, Index height, Index width, Scratch& s)
        : window(window), rows(height, window.height, window.down, window),
          columns(width, window.width, window.right, window), token(s.take<Index>(window.area())),
          region(s.take(round_up(window.area(), LANES))) {}

    void locate(Index index) {
        const Index image = index / (rows.windows * columns.windows);
        const Index top = index / columns.windows % rows.windows * window.height, bottom = top + window.height;
        const Index left = index % columns.windows * window.width, right = left + window.width;
        masked = rows.is_past_seam(bottom - 1) || columns.is_past_seam(right - 1);
        Index i = 0;
        for (Index y = top; y < bottom; y++)
            for (Index x = left, row = rows.source(y); x < right; x++, i++) {
                const Index column = columns.source(x);
                const bool inside = row < rows.length && column < columns.length;
                token[i] = inside ? (image * rows.length + row) * columns.length + column : -1;
                region[i] = 2 * rows.is_past_seam(y) + columns.is_past_seam(x);
            }
        for (; i % LANES; i++) region[i] = 0;
    }
};
