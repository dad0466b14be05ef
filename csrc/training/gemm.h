// The one matrix product of a training step: a linear layer, its input's gradient, or its weight's gradient.
//
// A task is a block of the result. It converts and lays out both operands as it goes, so weights are still read where
// they lie, and the same source serves fp32 and bf16. While one band of rows is multiplied, the memory that comes next
// is prefetched.
#pragma once

#include "../packed/tiles.h"
#include "operands.h"

namespace training {

// out[i][j] = base[i][j] + factor * slope[i][j] * (bias[j] + sum over k of left[i][k] * right[j][k])
struct GemmJob {
    Operand left, right;
    Index rows, columns, depth;
    Index parts;        // that the depth is cut into. `out` and `left_totals` hold one result for each.
    const float* bias;  // or null
    Map gelu_input;     // where GELU's slope is taken; or empty
    const float* base;  // in the layout of `out`; or null
    Map out;
    float* left_totals;  // (parts, rows): the sum of `left` over k, if k runs over tokens; or null
};

// The two kinds of inner loop. Each adds a block of HEIGHT rows, and up to WIDTH vectors, to `sums`. BAND rows are laid
// out at a time, and a long depth is taken in steps of STEP_WORDS, so that a task's memory fits the second-level cache.
template <class F> struct InRegisters {
    static constexpr Index HEIGHT = ROWS, WIDTH = VECTORS, BAND = 48, STEP_WORDS = 128;

    template <int V>
    static __attribute__((noinline)) void multiply(const char* a, const char* b, Index words, Rows sums, bool add,
                                                   Upcoming& upcoming) {
        constexpr int R = ROWS;
        Vec x[R][V];
        EACH_SUM x[r][v] = Vec{};
        for (const char* end = a + 4 * words; a < end; a += 4 * packed::GROUP_WORDS, b += packed::GROUP_BYTES) {
            packed::add_group<F>(x, a, b);
            upcoming.request<PER_WORD<F>>();
        }
        if (add) EACH_SUM x[r][v] += load(sums[r] + v * LANES);
        EACH_SUM store(sums[r] + v * LANES, x[r][v]);
    }
};

#ifdef HAS_TILES
struct InTiles : packed::TileSetup {
    static constexpr Index HEIGHT = 2 * packed::TILE_SIDE, WIDTH = 2, BAND = 64, STEP_WORDS = 192;

    template <int V>
    static INLINE void multiply(const char* a, const char* b, Index words, Rows sums, bool add, Upcoming& upcoming) {
        packed::multiply_tiles<packed::Bf16, 2, V>(a, {b, b + sizeof(Vec)}, WIDTH * sizeof(Vec), words, sums.data,
                                                   4 * sums.stride, add, [&] { upcoming.request<8>(); });
    }
};
#endif

constexpr Index BLOCK = CHUNK;  // columns of a task at most, and rows unless the depth takes one step

struct GemmPlan : GemmJob {
    bool has_one_step;  // then a band's sums are complete at once, and need no room beside the other bands'
    Index most_rows, down, across;

    GemmPlan(const GemmJob& job, Index threads)
        : GemmJob(job), has_one_step(depth <= CHUNK), most_rows(has_one_step ? 2 * BLOCK : BLOCK),
          down(ceil_div(rows, most_rows)), across(ceil_div(columns, BLOCK)) {
        // Square blocks read the least, so the longer side is cut until the threads get nearly equal shares.
        while (tasks() && 10 * tasks() < 9 * round_up(tasks(), threads)) {
            const Index height = rows / (down + 1), width = columns / (across + 1);
            if (most(height, width) < PANEL) break;
            height > width ? down++ : across++;
        }
    }

    Index tasks() const { return parts * down * across; }
};

template <class F, class Loop> struct GemmWorker {
    static constexpr Index HEIGHT = Loop::HEIGHT, WIDTH = Loop::WIDTH, COLUMNS = WIDTH * LANES, BAND = Loop::BAND;
    static constexpr Index DEPTH_UNIT = PER_WORD<F> * LANES, STEP = PER_WORD<F> * Loop::STEP_WORDS;
    static_assert(BAND % HEIGHT == 0 && BAND % LANES == 0 && BLOCK % COLUMNS == 0 && STEP <= CHUNK);

    const GemmPlan& job;
    Reader<F> left, right;
    char *band, *panels;  // `left` as (BAND, F::ROW) bytes; `right` as (BLOCK / COLUMNS, words, COLUMNS) words
    Rows sums;
    float *totals, *room;
    Upcoming upcoming;

    GemmWorker(const GemmPlan& job, Scratch& s)
        : job(job), left(job.left, job.most_rows, s), right(job.right, BLOCK, s), band(s.take_bytes(BAND * F::ROW)),
          panels(s.take_bytes(BLOCK * CHUNK * sizeof(typename F::Value))),
          sums{s.take((job.has_one_step ? BAND : BLOCK) * (BLOCK + LINE)), BLOCK + LINE}, totals(s.take(job.most_rows)),
          room(s.take(BLOCK)), upcoming(s, 3 * BAND + 2 * CHUNK) {}

    // Part `index` of `total` things that are cut evenly, at multiples of `unit`.
    static Range cut(Index total, Index unit, Index parts, Index index) {
        const Range units = packed::part(ceil_div(total, unit), parts, index);
        return {units.first * unit, least(units.count * unit, total - units.first * unit)};
    }

    static Range within(Range whole, Range some) { return {whole.first + some.first, some.count}; }

    void run(Index task) {
        const Index part = task / (job.down * job.across);
        const Range rows = cut(job.rows, HEIGHT, job.down, task / job.across % job.down);
        const Range columns = cut(job.columns, COLUMNS, job.across, task % job.across);
        const Range depth = cut(job.depth, DEPTH_UNIT, job.parts, part);
        const Index steps = job.has_one_step ? 1 : ceil_div(depth.count, STEP), bands = ceil_div(rows.count, BAND);
        auto step_at = [&](Index step) { return within(depth, cut(depth.count, DEPTH_UNIT, steps, step)); };
        auto band_at = [&](Index index) { return within(rows, packed::piece(rows.count, BAND, index)); };
        const bool has_totals = job.left_totals && columns.first == 0;
        if (has_totals) memset(totals, 0, job.most_rows * sizeof(float));
        left.start_at(rows.first), right.start_at(columns.first);

        [[maybe_unused]] const Loop loop{};  // sets up AMX's tiles for this task
        for (Index step = 0; step < steps; step++) {
            const Range some = step_at(step);
            const Index words = round_up(some.count, DEPTH_UNIT) / PER_WORD<F>;
            const bool is_last = step + 1 == steps;
            right.template lay_out<true>(columns, some, PanelPlaces{panels, words});
            for (Index index = 0; index < bands; index++) {
                const Range few = band_at(index), out{part * job.rows + few.first, few.count};
                const Rows own_sums = sums.from(job.has_one_step ? 0 : index * BAND);
                left.template lay_out<false>(few, some, BandPlaces{band}, has_totals ? totals + index * BAND : nullptr);
                upcoming.clear();  // what is queued last is fetched first
                if (!is_last) expect_share(columns, step_at(step + 1), bands, index);
                if (index + 1 < bands) left.expect(upcoming, band_at(index + 1), some);
                else if (!is_last) left.expect(upcoming, band_at(0), step_at(step + 1));
                if (is_last) expect_output(out, columns);
                multiply_band(few.count, ceil_div(columns.count, LANES), words, own_sums, step > 0);
                for (Index r = 0; is_last && r < few.count; r++) write(own_sums[r], out.first + r, columns);
            }
        }
        if (has_totals) memcpy(job.left_totals + part * job.rows + rows.first, totals, rows.count * sizeof(float));
    }

    // Where `Reader::lay_out` puts each operand's vectors.
    struct BandPlaces {
        char* band;
        INLINE float* operator()(Index row, Index v) const { return (float*)(band + row * F::ROW) + v * LANES; }
    };

    struct PanelPlaces {
        char* panels;
        Index words;
        INLINE float* operator()(Index word, Index v) const {
            return (float*)panels + (v / WIDTH * words + word) * COLUMNS + v % WIDTH * LANES;
        }
    };

    // Each band fetches its share of the tokens that `right` has in the next step.
    void expect_share(Range columns, Range depth, Index bands, Index index) {
        Range& tokens = job.right.sums_tokens ? depth : columns;
        tokens = within(tokens, packed::part(tokens.count, bands, index));
        right.expect(upcoming, columns, depth);
    }

    void expect_output(Range rows, Range columns) {
        Map base = job.out;
        base.data = (char*)job.base;
        for (const Map& map : {job.out, base, job.gelu_input})
            if (map.data) Reader<F>::queue(upcoming, map, rows, columns);
    }

    void multiply_band(Index rows, Index vectors, Index words, Rows to, bool add) {
        for (Index r = 0; r < rows; r += HEIGHT)
            for (Index v = 0; v < vectors; v += WIDTH)
                with_shape<1, WIDTH>(1, vectors - v, [&]<int, int V>() __attribute__((always_inline)) {
                    Loop::template multiply<V>(band + r * F::ROW, panels + v * words * sizeof(Vec), words,
                                               to.from(r, v * LANES), add, upcoming);
                });
    }

    // Finishes one row of sums, and stores it.
    INLINE void write(float* y, Index token, Range columns) {
        const Index count = columns.count;
        if (job.gelu_input.data) times_gelu_slope(y, floats_of<F>(job.gelu_input, token, columns, room), count);
        const float* bias = job.bias ? job.bias + columns.first : nullptr;
        auto biased = [=](Index c, Index n) { return bias ? load(y + c) + load(bias + c, n) : load(y + c); };
#ifdef HAS_BF16
        if (PER_WORD<F> > 1 && job.out.is_bf16) {
            uint16_t* out = job.out.at<uint16_t>(token, columns.first);
            return each_vector(count, [=](Index c, Index n) { store_bfloat16(out + c, biased(c, n), n); });
        }
#endif
        float* out = job.out.at(token, columns.first);
        if (!job.base) return each_vector(count, [=](Index c, Index n) { store(out + c, biased(c, n), n); });
        const float *base = job.base + job.out.row(token) * job.out.width + columns.first;
        const float factor = job.out.factor(token);
        each_vector(count, [=](Index c, Index n) { store(out + c, biased(c, n) * factor + load(base + c, n), n); });
    }

    static __attribute__((noinline)) void times_gelu_slope(float* y, const float* input, Index count) {
        in_groups(ceil_div(count, LANES), GROUP {
            EACH x[i] = load(input + (first + i) * LANES, count - (first + i) * LANES);
            gelu_slope(x);
            EACH store(y + (first + i) * LANES, load(y + (first + i) * LANES) * x[i]);
        });
    }
};

template <class F, class Loop = InRegisters<F>> int run_gemm(const Threads& threads, const GemmJob& job) {
    const GemmPlan plan(job, threads.count);
    return run_tasks<GemmWorker<F, Loop>>(threads, plan, plan.tasks());
}

}  // namespace training
