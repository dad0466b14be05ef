// A run of transformer blocks, such as a Swin's stage or a whole ViT, in one call.
//
// With enough windows, each thread takes a few at a time through the whole block, in its own cache. Otherwise all the
// threads share each step of the block. Both ways run the same code, and give the same bits.
#pragma once

#include <initializer_list>

#include "../attention.h"
#include "byte_attention.h"
#include "team.h"

namespace packed {

struct Block {
    Norm norm1, norm2;
    Layer qkv, proj, fc1, fc2;
    const float *pad, *table, *scale;  // as in AttentionJob
    Window window;                     // all of a job's blocks have one size of window; none is global attention
};

struct BlocksJob {
    const float* x;  // (batch, height, width, channels)
    float* out;
    Index batch, height, width, channels, heads, post_norm;
    const Block* blocks;
    Index count;
    float* workspace;  // BlocksPlan::workspace_floats() of them, on a cache line
};

constexpr Index TILE = 100;  // tokens multiplied at a time, at most: two 7 x 7 windows

// What a block computes for some tokens, between its input and its output.
struct Intermediates {
    Rows qkv, branch;  // `branch` is the attention's output, and then what a post-norm normalises
    Operand input, hidden;

    Intermediates(const BlocksJob& job, Index rows, Scratch& s) {
        Index input_bytes = 0, hidden_bytes = 0;
        for (const Block* b = job.blocks; b < job.blocks + job.count; b++) {
            for (const Layer& layer : {b->qkv, b->proj, b->fc1})
                input_bytes = most(input_bytes, Operand::bytes(layer, rows));
            hidden_bytes = most(hidden_bytes, Operand::bytes(b->fc2, rows));
        }
        qkv = {s.take(rows * 3 * job.channels), 3 * job.channels};
        branch = {s.take(rows * job.channels), job.channels};
        input = {s.take_bytes(input_bytes), rows};
        hidden = {s.take_bytes(hidden_bytes), rows};
    }
};

struct BlocksPlan : BlocksJob {
    Index threads, tokens, window_area, windows = 0;
    Index windows_at_once = 0;  // that one thread takes through a block; 0 if the threads share each step
    Index runs = 0;             // of consecutive windows; each is a task
    mutable Progress progress;

    BlocksPlan(const BlocksJob& job, Index threads)
        : BlocksJob(job), threads(threads), tokens(batch * height * width), window_area(blocks->window.area()) {
        if (!window_area) return;
        windows = batch * blocks->window.count_in(height, width);
        const bool shares_evenly = 10 * windows >= 9 * round_up(windows, threads);
        if (!shares_evenly || windows < 2 * threads) return;
        windows_at_once = most<Index>(1, least(TILE / window_area, windows / (8 * threads)));
        runs = least(ceil_div(windows, windows_at_once), 32 * threads);
    }

    Index shared_rows() const { return windows_at_once ? 0 : tokens; }
    Index own_rows() const { return windows_at_once * window_area; }

    Index workspace_floats() const {
        Scratch measure;
        Intermediates(*this, shared_rows(), measure);
        return measure.used;
    }
};

struct BlocksWorker {
    const BlocksPlan& job;
    Scratch workspace;
    Intermediates shared, own;
    Rows own_tokens, normalized, activated;
    Index* origin;              // where each of `own_tokens` lies in the map
    Scratch attention_scratch;  // each block's attention starts again from here

    BlocksWorker(const BlocksPlan& job, Scratch& s)
        : job(job), workspace{job.workspace}, shared(job, job.shared_rows(), workspace), own(job, job.own_rows(), s),
          own_tokens{s.take(job.own_rows() * job.channels), job.channels},
          normalized{s.take(ENCODED_AT_ONCE * job.channels), job.channels},
          activated{s.take(TILE * (CHUNK + LINE)), CHUNK + LINE}, origin(s.take<Index>(job.own_rows())),
          attention_scratch(s) {
        if (job.window_area) window_attention(job.blocks[0], own, s);
        for (Index i = 0; !job.window_area && i < job.count; i++) {
            Scratch needed{nullptr, attention_scratch.used};
            with_global_attention(job.blocks[i], needed, [](auto) {});
            s.used = most(s.used, needed.used);
        }
    }

    AttentionWorker window_attention(const Block& b, const Intermediates& on, Scratch& s) const {
        return {{on.qkv.data, b.pad, b.table, b.scale, job.batch, job.height, job.width, job.heads,
                 job.channels / job.heads, b.window, 1, on.branch.data}, s, job.windows_at_once ? job.heads : 1};
    }

    // Calls body(attention). That is rounded only where the layer before it is.
    template <class Body> void with_global_attention(const Block& b, Scratch& s, Body body) const {
        const Index tokens = job.height * job.width, head_size = job.channels / job.heads;
#ifdef HAS_BYTE_ATTENTION
        if (b.qkv.precision == INT8 && tokens >= ByteAttention::FEWEST_TOKENS)
            return body(ByteAttention(tokens, job.heads, head_size, s));
#endif
        body(GlobalAttention(tokens, job.heads, head_size, s));
    }

    void run(Index) {
        Team team(job.progress, job.threads);
        for (Index i = 0; i < job.count; i++) {
            const float* x = i == 0 ? job.x : job.out;
            if (job.windows_at_once) divide_block(team, job.blocks[i], x);
            else share_block(team, job.blocks[i], x);
        }
    }

    void divide_block(Team& team, const Block& b, const float* x) {
        Scratch s = attention_scratch;
        AttentionWorker attention = window_attention(b, own, s);
        team.each(job.runs, [&](Index task) {
            const Range run = part(ceil_div(job.windows, job.windows_at_once), job.runs, task);
            for (Index n = run.first, end = n + run.count; n < end; n++) {
                attention.upcoming.clear();
                if (n + 1 < end) expect(attention, x, piece(job.windows, job.windows_at_once, n + 1));
                own_block(attention, b, x, piece(job.windows, job.windows_at_once, n));
            }
        });
    }

    // Has the attention step prefetch the tokens of the windows that come next, as far as its list has room.
    void expect(AttentionWorker& attention, const float* x, Range windows) const {
        for (Index w = 0; w < least<Index>(windows.count, 3); w++) {
            attention.locate(windows.first + w);
            for (Index i = 0; i < attention.count; i++) {
                if (attention.token[i] < 0) continue;
                attention.upcoming.add(x + attention.token[i] * job.channels, job.channels);
                if (x != job.out) attention.upcoming.add(job.out + attention.token[i] * job.channels, job.channels);
            }
        }
    }

    // Each token lies in one window, so the map can be updated in place.
    void own_block(AttentionWorker& attention, const Block& b, const float* x, Range windows) {
        const Index bytes = job.channels * sizeof(float);
        Index rows = 0;
        for (Index w = 0; w < windows.count; w++) {
            attention.locate(windows.first + w);
            for (Index i = 0; i < attention.count; i++)
                if (attention.token[i] >= 0) origin[rows++] = attention.token[i];
        }
        for (Index r = 0; r < rows; r++) memcpy(own_tokens[r], x + origin[r] * job.channels, bytes);
        Team alone;
        run_block(alone, b, own_tokens, rows, own, [&] {
            for (Index w = 0, row = 0; w < windows.count; w++) {
                attention.locate(windows.first + w);
                for (Index i = 0; i < attention.count; i++)
                    if (attention.token[i] >= 0) attention.token[i] = row++;
                for (Index head = 0; head < job.heads; head++) attention.use_head(head), attention.attend_window();
            }
        });
        for (Index r = 0; r < rows; r++) memcpy(job.out + origin[r] * job.channels, own_tokens[r], bytes);
    }

    void share_block(Team& team, const Block& b, const float* x) {
        const Rows out{job.out, job.channels};
        if (x != job.out) team.each(job.threads, [&](Index task) {
            const Range rows = part(job.tokens, job.threads, task);
            memcpy(out[rows.first], x + rows.first * job.channels, rows.count * job.channels * sizeof(float));
        });
        run_block(team, b, out, job.tokens, shared, [&] {
            Scratch s = attention_scratch;
            if (job.window_area) {
                AttentionWorker attention = window_attention(b, shared, s);
                team.each(job.heads * job.windows, [&](Index task) {
                    attention.use_head(task / job.windows);
                    attention.locate(task % job.windows);
                    attention.attend_window();
                });
            } else {
                with_global_attention(b, s, [&](auto attention) {
                    const Index tasks = attention.tasks(job.batch);
                    team.each(tasks, [&](Index task) { attention.run(task, shared.qkv, shared.branch); });
                });
            }
        });
    }

    // The block itself, in place on `x`. `attend` takes `on.qkv` to `on.branch`.
    template <class Attend>
    void run_block(Team& team, const Block& b, Rows x, Index rows, const Intermediates& on, Attend attend) {
        prepare(team, b.qkv, x, rows, job.post_norm ? Norm{} : b.norm1, on.input);
        linear(team, b.qkv, on.input, rows, on.qkv, false);
        attend();
        prepare(team, b.proj, on.branch, rows, Norm{}, on.input);
        add_branch(team, b.proj, on.input, rows, b.norm1, on.branch, x);
        prepare(team, b.fc1, x, rows, job.post_norm ? Norm{} : b.norm2, on.input);
        expand(team, b, rows, on);
        add_branch(team, b.fc2, on.hidden, rows, b.norm2, on.branch, x);
    }

    template <class Body> INLINE void each_few_rows(Team& team, Index rows, Body body) {
        const Index parts = least(ceil_div(rows, ENCODED_AT_ONCE), team.size > 1 ? 2 * team.size : 1);
        team.each(parts, [&](Index task) {
            const Range some = part(rows, parts, task);
            for (Index r = 0; r < some.count; r += ENCODED_AT_ONCE)
                body(Range{some.first + r, least(ENCODED_AT_ONCE, some.count - r)});
        });
    }

    // to = norm(x), or x itself, in the layer's format.
    void prepare(Team& team, const Layer& layer, Rows x, Index rows, Norm norm, Operand to) {
        each_few_rows(team, rows, [&](Range few) {
            if (norm.weight) normalize<false>(x.from(few.first), few.count, layer.inputs, norm, normalized);
            encode(layer, norm.weight ? normalized : x.from(few.first), few, {0, layer.inputs}, to);
        });
    }

    // Cuts the output channels finer until each thread has several tasks.
    void linear(Team& team, const Layer& layer, Operand x, Index rows, Rows out, bool add) {
        const Index tiles = ceil_div(rows, TILE), wanted = team.size > 1 ? ceil_div(8 * team.size, tiles) : 1;
        const Index width = least(CHUNK, ceil_div(layer.panels(), wanted) * PANEL);
        team.each(tiles * ceil_div(layer.outputs, width), [&](Index task) {
            const Range tile = part(rows, tiles, task % tiles), columns = piece(layer.outputs, width, task / tiles);
            multiply(layer, x, tile, columns, out.from(tile.first, columns.first), add);
        });
    }

    // x += layer(input), through the norm if it follows the branch.
    void add_branch(Team& team, const Layer& layer, Operand input, Index rows, Norm norm, Rows spare, Rows x) {
        linear(team, layer, input, rows, job.post_norm ? spare : x, !job.post_norm);
        if (job.post_norm) each_few_rows(team, rows, [&](Range few) {
            normalize<true>(spare.from(few.first), few.count, job.channels, norm, x.from(few.first));
        });
    }

    // on.hidden = gelu(fc1(on.input)). A task needs a whole chunk to find its scale, so the tokens are cut finer.
    void expand(Team& team, const Block& b, Index rows, const Intermediates& on) {
        const Index chunks = b.fc2.chunks(), wanted = team.size > 1 ? ceil_div(4 * team.size, chunks) : 1;
        const Index tiles = most(ceil_div(rows, TILE), least(wanted, ceil_div(rows, 2 * ROWS)));
        team.each(tiles * chunks, [&](Index task) {
            const Range tile = part(rows, tiles, task % tiles), columns = piece(b.fc1.outputs, CHUNK, task / tiles);
            multiply(b.fc1, on.input, tile, {columns.first, round_up(columns.count, LANES)}, activated, false);
            for (Index r = 0; r < tile.count; r += ENCODED_AT_ONCE) {
                const Index few = least(ENCODED_AT_ONCE, tile.count - r);
                for (Index i = r; i < r + few; i++)
                    (b.fc2.precision == INT8 ? apply_gelu<true> : apply_gelu<false>)(activated[i], columns.count);
                encode(b.fc2, activated.from(r), {tile.first + r, few}, columns, on.hidden);
            }
        });
    }
};

}  // namespace packed
