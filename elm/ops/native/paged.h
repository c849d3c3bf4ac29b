// Attention over a pool of pages, laid out as `KVCache` describes.
#pragma once

#include "attention.h"

// q is [tokens][heads][size], and k and v are [tokens][kv_heads][size]. `pages` and `scales` are those of one layer.
// With a null k nothing is written. `bias` is [heads][distances], to be added to the products, or null.
template <class Stored>
struct Paged {
  static constexpr bool kScaled = std::is_same_v<Stored, int8_t>;

  const float *q, *k, *v, *bias;
  Stored* pages;
  float* scales;
  const int32_t *page_table, *kv_lengths, *query_starts;
  Size tokens, heads, kv_heads, size, sequences, table_width, page_size, window, distances;
  Size rows_per_head;  // 2 for a key and a value, or 1 for a latent that is both.
  bool causal, chunked;
  Scoring scoring;
  float *mixed, *lse;

  // For the query whose last key comes just before `end`.
  Size first_key(Size end) const { return chunked ? (end - 1) / window * window : std::max<Size>(0, end - window); }

  void run() const {
    std::vector<std::pair<Size, Size>> blocks;
    for (Size sequence = 0; sequence < sequences; sequence++) {
      if (k) write(sequence);
      for (Size at = 0; at < query_count(sequence) * group(); at += kQueries) blocks.emplace_back(sequence, at);
    }
    std::fill(mixed + query_starts[sequences] * heads * size, mixed + tokens * heads * size, 0.f);
    std::fill(lse + query_starts[sequences] * heads, lse + tokens * heads, 0.f);
    pool->run(blocks.size() * kv_heads, [&](Size task) {
      auto [sequence, at] = blocks[task / kv_heads];
      if (query_count(sequence) > 1) return attend_many(sequence, task % kv_heads, at);
      for (Size end = std::min(group(), at + kQueries); at < end;) at += attend_one(sequence, task % kv_heads, at, end - at);
    });
  }

 private:
  Size group() const { return heads / kv_heads; }
  Size query_count(Size sequence) const { return query_starts[sequence + 1] - query_starts[sequence]; }
  Size value_row(Size row) const { return row + rows_per_head - 1; }
  float bias_at(Size head, Size distance) const { return bias[head * distances + std::clamp<Size>(distance, 0, distances - 1)]; }
  float scale(Size row) const { return kScaled ? scales[row] : 1; }

  // Calls visit(index, row) for `count` positions. `row` is that of the key in the pool.
  template <class Visit>
  INLINE void for_rows(Size sequence, Size head, Size first, Size count, const Visit& visit) const {
    const int32_t* page = page_table + sequence * table_width + first / page_size;
    for (Size index = 0, slot = first % page_size; index < count; index++, slot++) {
      if (slot == page_size) page++, slot = 0;
      visit(index, ((*page * page_size + slot) * kv_heads + head) * rows_per_head);
    }
  }

  void write_row(const float* from, Size row) const {
    if constexpr (kScaled) {
      float step = scales[row] = largest_magnitude(from, size) / 127;
      for (Size d = 0; d < size; d++) pages[row * size + d] = std::isnormal(step) ? std::nearbyint(from[d] / step) : 0;
    } else {
      for (Size d = 0; d < size; d++) pages[row * size + d] = from[d];
    }
  }

  void write(Size sequence) const {
    Size count = query_count(sequence);
    for (Size head = 0; head < kv_heads; head++) {
      for_rows(sequence, head, kv_lengths[sequence] - count, count, [&](Size index, Size row) {
        Size source = ((query_starts[sequence] + index) * kv_heads + head) * size;
        write_row(k + source, row);
        if (rows_per_head == 2) write_row(v + source, row + 1);
      });
    }
  }

  void attend_many(Size sequence, Size head, Size start) const {
    QueryBlock block(size);
    Size count = query_count(sequence);
    for (Size at = start; at < std::min(count * group(), start + kQueries); at++) {
      Size token = at / group(), end = kv_lengths[sequence] - (causal ? count - token - 1 : 0);
      block.add((query_starts[sequence] + token) * heads + head * group() + at % group(), first_key(end), end);
    }
    thread_local Scratch memory;
    Rows both{memory.floats(2 * kKeys * size), 2 * size};
    auto fetch = [&](Size first, Size keys) {
      for_rows(sequence, head, first, keys, [&](Size index, Size row) {
        for (Size half = 0; half < rows_per_head; half++) {
          for (Size d = 0; d < size; d += kLanes) {
            store(both[index] + half * size + d, load(pages + (row + half) * size + d) * scale(row + half));
          }
        }
      });
      return KeysAndValues{both, Rows{both.data + value_row(0) * size, both.stride}};
    };
    auto add_bias = [&](Rows products, Size first, Size keys) {
      for (Size query = 0; bias && query < block.count; query++) {
        for (Size key = 0; key < keys; key++) {
          products[key][query] += bias_at(block.row(query) % heads, block.position(query) - first - key);
        }
      }
    };
    attend_block(block, scoring, q, fetch, add_bias, mixed, lse);
  }

  // Returns how many heads of the group it took.
  Size attend_one(Size sequence, Size head, Size at, Size left) const {
    Size row = query_starts[sequence] * heads + head * group() + at;
    if (left >= 4) return decode<4>(sequence, head, row), 4;
    if (left == 3) return decode<3>(sequence, head, row), 3;
    if (left == 2) return decode<2>(sequence, head, row), 2;
    return decode<1>(sequence, head, row), 1;
  }

  // One token has too few queries to fill a vector, so here vectors run along the features.
  template <int Heads>
  void decode(Size sequence, Size head, Size query_row) const {
    Size end = kv_lengths[sequence], first = first_key(end), count = end - first;
    thread_local Scratch memory;
    thread_local std::vector<Size> row_memory;
    Size padded = ceil_div(count, kLanes) * kLanes;
    Rows scores{memory.floats(Heads * padded), padded};
    row_memory.resize(count + kAhead);
    Size* rows = row_memory.data();
    for_rows(sequence, head, first, count, [&](Size index, Size row) { rows[index] = row; });
    std::fill_n(rows + count, kAhead, rows[0]);

    const float* queries = q + query_row * size;
    for (Size key = 0; key < count; key++) {
      const char* ahead = reinterpret_cast<const char*>(pages + rows[key + kAhead] * size);
      for (Size line = 0; line < rows_per_head * size * Size(sizeof(Stored)); line += 64) __builtin_prefetch(ahead + line);
      Vec products[Heads] = {};
      for (Size d = 0; d < size; d += kLanes) {
        Vec features = load(pages + rows[key] * size + d);
        UNROLL for (int h = 0; h < Heads; h++) products[h] += features * load(queries + h * size + d);
      }
      UNROLL for (int h = 0; h < Heads; h++) scores[h][key] = sum(products[h]) * scale(rows[key]);
    }
    for (int h = 0; bias && h < Heads; h++) {
      for (Size key = 0; key < count; key++) scores[h][key] += bias_at((query_row + h) % heads, count - 1 - key);
    }
    float inverse_totals[Heads];
    for (int h = 0; h < Heads; h++) inverse_totals[h] = 1 / exponentiate(scores[h], count, padded, lse + query_row + h);
    float* out = mixed + query_row * size;
    Size d = 0;
    for (; d + kTileColumns <= size; d += kTileColumns) mix<Heads, kTileVectors>(scores, rows, count, d, inverse_totals, out);
    for (; d < size; d += kLanes) mix<Heads, 1>(scores, rows, count, d, inverse_totals, out);
  }

  // Turns products into the softmax's numerators, writes the log-sum-exp, and returns their sum.
  float exponentiate(float* scores, Size count, Size padded, float* own_lse) const {
    std::fill(scores + count, scores + padded, scores[0]);
    Vec peaks = splat(kMasked), total = {};
    for (Size key = 0; key < padded; key += kLanes) {
      store(scores + key, scoring(load(scores + key)));
      peaks = larger(peaks, load(scores + key));
    }
    float peak = peaks[0];
    for (int lane = 1; lane < kLanes; lane++) peak = std::max(peak, peaks[lane]);
    std::fill(scores + count, scores + padded, kMasked);
    for (Size key = 0; key < padded; key += kLanes) {
      store(scores + key, exp(load(scores + key) - peak));
      total += load(scores + key);
    }
    *own_lse = peak + std::log(sum(total));
    return sum(total);
  }

  template <int Heads, int Vectors>
  void mix(Rows weights, const Size* rows, Size count, Size d, const float* inverse_totals, float* out) const {
    Vec sums[Heads][Vectors] = {};
    for (Size key = 0; key < count; key++) {
      UNROLL for (int v = 0; v < Vectors; v++) {
        Vec features = load(pages + value_row(rows[key]) * size + d + v * kLanes) * scale(value_row(rows[key]));
        UNROLL for (int h = 0; h < Heads; h++) sums[h][v] += features * weights[h][key];
      }
    }
    UNROLL for (int h = 0; h < Heads; h++) {
      UNROLL for (int v = 0; v < Vectors; v++) store(out + h * size + d + v * kLanes, sums[h][v] * inverse_totals[h]);
    }
  }

  static constexpr Size kAhead = 16;
};
