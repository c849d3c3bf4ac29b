// Flash attention, forward and backward. A vector holds one key's scores for several queries, so the softmax needs no
// work across lanes, and keys and values are read where they lie.
#pragma once

#include "threads.h"
#include "tile.h"

constexpr Size kQueries = kTileColumns, kKeys = 96;
constexpr float kMasked = -1e30f;

struct Scoring {
  float scale, soft_cap;
  INLINE Vec operator()(Vec products) const {
    return soft_cap ? soft_cap * tanh(products * (scale / soft_cap)) : products * scale;
  }
  INLINE Vec slope(Vec scores) const {
    return soft_cap ? scale * (1.f - scores * scores / (soft_cap * soft_cap)) : splat(scale);
  }
};

// Up to kQueries queries that share a KV head: the heads of its group, for one token after another.
class QueryBlock {
 public:
  Size count = 0, size, begin = INT32_MAX, end = 0;

  explicit QueryBlock(Size head_size) : size(head_size) {}

  // `row` counts heads over all tokens. The query sees the keys from `first` up to `last`.
  void add(Size row, int32_t first, int32_t last) {
    rows_[count] = row, first_[count] = first, last_[count++] = last;
    begin = std::min<Size>(begin, first), end = std::max<Size>(end, last);
  }

  Size columns() const { return ceil_div(count, kLanes) * kLanes; }
  Size row(Size query) const { return rows_[query]; }
  Size position(Size query) const { return last_[query] - 1; }

  bool all_see(Size first, Size last) const {
    return *std::max_element(first_, first_ + count) <= first && last <= *std::min_element(last_, last_ + count);
  }

  INLINE Ints sees(Size column, int32_t key) const {
    return (read<Ints>(first_ + column) <= key) & (key < read<Ints>(last_ + column));
  }

  INLINE Ints sees_run(Size query, int32_t key) const {
    return (first_[query] - key <= lanes()) & (lanes() < last_[query] - key);
  }

  // Copies the block's rows of `from` into `plain` [query][word] and `flipped` [word][query].
  template <class Word = Floats>
  void gather(const float* from, Rows plain, Rows flipped) const {
    for (Size query = 0; query < count; query++) Word::pack(from + rows_[query] * size, size, plain[query]);
    std::fill(plain[count], plain[columns()], 0.f);
    transpose(plain.data, plain.stride, flipped.data, flipped.stride, columns(), size / Word::kPerWord);
  }

  void scatter(Rows flipped, Rows plain, float* to) const {
    transpose(flipped.data, flipped.stride, plain.data, plain.stride, size, count);
    for (Size query = 0; query < count; query++) std::copy_n(plain[query], size, to + rows_[query] * size);
  }

 private:
  Size rows_[kQueries];
  int32_t first_[kQueries] = {}, last_[kQueries] = {};
};

struct KeysAndValues {
  Strided keys, values;
  const char* const* next = nullptr;  // Where each key of the next run lies, if those should be prefetched.
};

// `fetch(first, count)` gives that run of keys and values. `add_bias(products, first, count)` may change its products.
template <class Word, class Fetch, class AddBias>
void attend_block(const QueryBlock& block, Scoring scoring, const float* q, const Fetch& fetch, const AddBias& add_bias,
                  float* mixed, float* lse) {
  thread_local Scratch memory;
  Size size = block.size, columns = block.columns();
  Rows plain{memory.floats((3 * size + kKeys) * kQueries + kKeys * size), size}, queries{plain[kQueries], kQueries};
  Rows sums{queries[size], kQueries}, scores{sums[size], kQueries}, words{scores[kKeys], size};
  Vec peaks[kTileVectors], totals[kTileVectors] = {};
  std::fill_n(peaks, kTileVectors, splat(kMasked));
  block.gather<Word>(q, plain, queries);
  std::fill(sums.data, sums[size], 0.f);

  for (Size first = block.begin; first < block.end; first += kKeys) {
    Size count = std::min(kKeys, block.end - first);
    KeysAndValues run = fetch(first, count);
    if constexpr (Word::kPerWord == 2) {
      for (Size key = 0; key < count; key++) Word::pack(run.keys.data + key * run.keys.row, size, words[key]);
      run.keys = words;
    }
    multiply<Word>(scores, run.keys, queries, count, columns, size / Word::kPerWord, false);
    add_bias(scores, first, count);
    bool masked = !block.all_see(first, first + count);
    for (Size column = 0, v = 0; column < columns; column += kLanes, v++) {
      Vec peak = peaks[v], total = {};
      for (Size key = 0; key < count; key++) {
        Vec score = scoring(load(scores[key] + column));
        if (masked) score = choose(block.sees(column, first + key), score, splat(kMasked));
        store(scores[key] + column, score);
        peak = larger(peak, score);
      }
      for (Size key = 0; key < count; key++) {
        if (run.next) __builtin_prefetch(run.next[key] + 64 * v, 0, 2);
        Vec weight = exp(load(scores[key] + column) - peak);
        store(scores[key] + column, weight);
        total += weight;
      }
      Vec kept = exp(peaks[v] - peak);
      for (Size d = 0; d < size; d++) store(sums[d] + column, load(sums[d] + column) * kept);
      totals[v] = totals[v] * kept + total, peaks[v] = peak;
    }
    if constexpr (Word::kPerWord == 2) {
      pair_rows<Word>(scores, scores, count, columns), pair_rows<Word>(run.values, words, count, size);
      run.values = words;
    }
    multiply<Word>(sums, run.values.transposed(), scores, size, columns, ceil_div(count, Word::kPerWord), true);
  }

  for (Size column = 0, v = 0; column < columns; column += kLanes, v++) {
    Vec inverse = 1.f / totals[v];
    for (Size d = 0; d < size; d++) store(sums[d] + column, load(sums[d] + column) * inverse);
  }
  block.scatter(sums, plain, mixed);
  for (Size query = 0; query < block.count; query++) {
    Size v = query / kLanes, lane = query % kLanes;
    lse[block.row(query)] = peaks[v][lane] + std::log(totals[v][lane]);
  }
}

// q is [batch][queries][heads][size], and k and v are [batch][keys][kv_heads][size].
struct Sequences {
  const float *q, *k, *v;
  const int32_t *first, *last;
  Size batch, queries, keys, heads, kv_heads, size;
  Scoring scoring;

  Size blocks() const { return ceil_div(queries * heads / kv_heads, kQueries); }
  Size key_stride() const { return kv_heads * size; }

  // A `stream` is one KV head of one batch row.
  Size key_offset(Size stream, Size key) const {
    return (stream / kv_heads * keys + key) * key_stride() + stream % kv_heads * size;
  }

  KeysAndValues run(Size stream, Size key) const {
    return {{k + key_offset(stream, key), key_stride(), 1}, {v + key_offset(stream, key), key_stride(), 1}};
  }

  QueryBlock block(Size stream, Size index) const {
    QueryBlock result(size);
    Size group = heads / kv_heads;
    for (Size at = index * kQueries; at < std::min(queries * group, (index + 1) * kQueries); at++) {
      Size token = stream / kv_heads * queries + at / group;
      result.add(token * heads + stream % kv_heads * group + at % group, first[token], last[token]);
    }
    return result;
  }
};

inline void attention_forward(const Sequences& s, float* mixed, float* lse) {
  pool->run(s.batch * s.kv_heads * s.blocks(), [&](Size task) {
    Size stream = task / s.blocks();
    auto fetch = [&](Size key, Size) { return s.run(stream, key); };
    attend_block<Floats>(s.block(stream, task % s.blocks()), s.scoring, s.q, fetch, [](Rows, Size, Size) {}, mixed, lse);
  });
}

struct Gradients {
  const float *mixed, *lse, *d_mixed, *d_lse;
  float *dq, *dk, *dv;
};

inline void backward_block(const Sequences& s, Size stream, const QueryBlock& block, const Gradients& g) {
  thread_local Scratch memory;
  Size size = s.size, columns = block.columns();
  Rows q{memory.floats((5 * size + 2 * kKeys) * kQueries), size}, d_out{q[kQueries], size};
  Rows q_flipped{d_out[kQueries], kQueries}, d_out_flipped{q_flipped[size], kQueries}, dq{d_out_flipped[size], kQueries};
  Rows weights{dq[size], kQueries}, d_scores{weights[kKeys], kQueries};
  block.gather(s.q, q, q_flipped);
  block.gather(g.d_mixed, d_out, d_out_flipped);
  float lse[kQueries] = {}, baselines[kQueries] = {};
  for (Size query = 0; query < block.count; query++) {
    Vec product = {};
    for (Size d = 0; d < size; d += kLanes) product += load(d_out[query] + d) * load(g.mixed + block.row(query) * size + d);
    baselines[query] = sum(product) - g.d_lse[block.row(query)];
    lse[query] = g.lse[block.row(query)];
  }

  for (Size first = block.begin; first < block.end; first += kKeys) {
    Size count = std::min(kKeys, block.end - first), offset = s.key_offset(stream, first);
    KeysAndValues run = s.run(stream, first);
    multiply(weights, run.keys, q_flipped, count, columns, size, false);
    multiply(d_scores, run.values, d_out_flipped, count, columns, size, false);
    for (Size key = 0; key < count; key++) {
      for (Size column = 0; column < columns; column += kLanes) {
        Vec score = s.scoring(load(weights[key] + column));
        Vec weight = choose(block.sees(column, first + key), exp(score - load(lse + column)), Vec{});
        Vec d_score = weight * (load(d_scores[key] + column) - load(baselines + column));
        store(weights[key] + column, weight);
        store(d_scores[key] + column, d_score * s.scoring.slope(score));
      }
    }
    multiply(dq, run.keys.transposed(), d_scores, size, columns, count, first != block.begin);
    multiply({g.dk + offset, s.key_stride()}, d_scores, q, count, size, block.count, true);
    multiply({g.dv + offset, s.key_stride()}, weights, d_out, count, size, block.count, true);
  }
  block.scatter(dq, q, g.dq);
}

// dk and dv have `splits` copies, each written by one task, so that the sums do not depend on the threads' timing.
inline void attention_backward(const Sequences& s, const Gradients& all, Size splits) {
  pool->run(s.batch * s.kv_heads * splits, [&](Size task) {
    Size stream = task / splits, split = task % splits, offset = split * s.batch * s.keys * s.key_stride();
    Gradients g = all;
    g.dk += offset, g.dv += offset;
    for (Size key = 0; key < s.keys; key++) {
      for (float* gradient : {g.dk, g.dv}) std::fill_n(gradient + s.key_offset(stream, key), s.size, 0.f);
    }
    for (Size index = split; index < s.blocks(); index += splits) backward_block(s, stream, s.block(stream, index), g);
  });
}
