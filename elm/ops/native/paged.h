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
    struct Task { Size sequence, start, head, heads; };
    std::vector<Task> tasks;
    // A token's heads lie side by side, so a task with few queries reads as many of them as the threads can spare.
    Size in_use = std::lower_bound(query_starts, query_starts + sequences, query_starts[sequences]) - query_starts;
    Size together = ceil_div(in_use * kv_heads, 2 * pool->size);
    for (Size sequence = 0; sequence < sequences; sequence++) {
      if (k) write(sequence);
      for (Size head = 0, step = query_count(sequence) > kFewTokens ? 1 : together; head < kv_heads; head += step) {
        for (Size at = 0; at < query_count(sequence) * group(); at += kQueries)
          tasks.push_back({sequence, at, head, std::min(step, kv_heads - head)});
      }
    }
    std::fill(mixed + query_starts[sequences] * heads * size, mixed + tokens * heads * size, 0.f);
    std::fill(lse + query_starts[sequences] * heads, lse + tokens * heads, 0.f);
    pool->run(tasks.size(), [&](Size index) {
      auto [sequence, start, head, count] = tasks[index];
      if (query_count(sequence) > kFewTokens) attend_many(sequence, head, queries_of(sequence, head, start));
      else attend_few(sequence, head, count, queries_of(sequence, head, start));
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

  QueryBlock queries_of(Size sequence, Size head, Size start) const {
    QueryBlock block(size);
    Size count = query_count(sequence);
    for (Size at = start; at < std::min(count * group(), start + kQueries); at++) {
      Size token = at / group(), end = kv_lengths[sequence] - (causal ? count - token - 1 : 0);
      block.add((query_starts[sequence] + token) * heads + head * group() + at % group(), first_key(end), end);
    }
    return block;
  }

  void attend_many(Size sequence, Size head, const QueryBlock& block) const {
    thread_local Scratch memory;
    Rows both{memory.floats(2 * kKeys * size), 2 * size};
    const char* next[kKeys] = {};
    auto fetch = [&](Size first, Size keys) {
      for_rows(sequence, head, first + keys, std::min(kKeys, block.end - first - keys), [&](Size index, Size row) {
        next[index] = reinterpret_cast<const char*>(pages + row * size);
      });
      for_rows(sequence, head, first, keys, [&](Size index, Size row) {
        const Stored* stored = pages + row * size;
        float* to = both[index];
        for (Size d = 0, width = size, end = rows_per_head * size; d < end; d += kLanes) {
          store(to + d, load(stored + d) * scale(row + (d >= width)));
        }
      });
      return KeysAndValues{both, Rows{both.data + value_row(0) * size, both.stride}, next};
    };
    auto add_bias = [&](Rows products, Size first, Size keys) {
      for (Size query = 0; bias && query < block.count; query++) {
        for (Size key = 0; key < keys; key++) {
          products[key][query] += bias_at(block.row(query) % heads, block.position(query) - first - key);
        }
      }
    };
    attend_block<std::conditional_t<std::is_same_v<Stored, Bf16>, Pairs, Floats>>(block, scoring, q, fetch, add_bias, mixed, lse);
  }

  // A few queries would not fill a vector, so here vectors run along the features. Keys come in runs that begin at
  // multiples of the lanes, so a token's result has the same bits whether draft tokens follow it or not.
  void attend_few(Size sequence, Size first_head, Size count, const QueryBlock& block) const {
    thread_local Scratch memory;
    Rows totals{memory.floats(count * kQueries), kQueries};
    auto for_queries = [&](auto visit) {
      for (Size head = 0; head < count; head++)
        for (Size query = 0; query < block.count; query++) visit(block.row(query) + head * group(), totals[head][query]);
    };
    for_queries([&](Size row, float& total) { total = 0, lse[row] = kMasked, std::fill_n(mixed + row * size, size, 0.f); });
    Size rows[2 * kLanes];
    for (Size first = block.begin / kLanes * kLanes; first < block.end; first += kLanes) {
      // Masked lanes read a key that exists.
      Size begin = std::max(first, block.begin), keys = std::min(first + 2 * kLanes, block.end) - begin;
      for_rows(sequence, first_head, begin, keys, [&](Size index, Size row) { rows[begin - first + index] = row; });
      std::fill(rows, rows + begin - first, rows[begin - first]);
      std::fill(rows + begin - first + keys, rows + 2 * kLanes, rows[0]);
      for (Size head = 0; head < count; head++) attend_run<4>(block, 0, head, first, rows, totals[head]);
    }
    for_queries([&](Size row, float& total) {
      for (Size d = 0; d < size; d++) mixed[row * size + d] *= 1 / total;
      lse[row] += std::log(total);
    });
  }

  // Adds one vector's worth of keys to the queries from `start` on. Meanwhile `lse` holds their peaks.
  template <int Queries>
  void attend_run(const QueryBlock& block, Size start, Size head, Size first, const Size* rows, float* totals) const {
    for (Size offset = head * rows_per_head; start + Queries <= block.count; start += Queries) {
      Size own[Queries];
      Vec partial[Queries][kLanes], weights[Queries], kept[Queries], key_scales, value_scales;
      UNROLL for (int h = 0; h < Queries; h++) own[h] = block.row(start + h) + head * group();
      for (int key = 0; key < kLanes; key++) {
        const Stored *stored = pages + (rows[key] + offset) * size, *ahead = pages + (rows[kLanes + key] + offset) * size;
        Vec products[Queries] = {};
        for (Size d = 0; d < size; d += kLanes) {
          __builtin_prefetch(ahead + d, 0, 2);
          UNROLL for (int h = 0; h < Queries; h++) products[h] += load(stored + d) * load(q + own[h] * size + d);
        }
        UNROLL for (int h = 0; h < Queries; h++) partial[h][key] = products[h];
        if (kScaled) key_scales[key] = scale(rows[key] + offset), value_scales[key] = scale(value_row(rows[key] + offset));
      }
      UNROLL for (int h = 0; h < Queries; h++) {
        Vec scores = kScaled ? sums(partial[h]) * key_scales : sums(partial[h]);
        for (int key = 0; bias && key < kLanes; key++)
          scores[key] += bias_at(own[h] % heads, block.position(start + h) - first - key);
        Ints seen = block.sees_run(start + h, first);
        scores = choose(seen, scoring(scores), splat(kMasked));
        float peak = std::max(lse[own[h]], largest(scores));
        weights[h] = choose(seen, exp(scores - peak), Vec{}), kept[h] = exp(splat(lse[own[h]] - peak));
        totals[start + h] = totals[start + h] * kept[h][0] + sum(weights[h]), lse[own[h]] = peak;
        if (kScaled) weights[h] *= value_scales;
      }
      Size d = 0;
      for (; d + kTileColumns <= size; d += kTileColumns) mix<Queries, kTileVectors>(own, weights, kept, rows, value_row(offset), d);
      for (; d < size; d += kLanes) mix<Queries, 1>(own, weights, kept, rows, value_row(offset), d);
    }
    if constexpr (Queries > 1) attend_run<Queries - 1>(block, start, head, first, rows, totals);
  }

  template <int Queries, int Vectors>
  INLINE void mix(const Size* own, const Vec* weights, const Vec* kept, const Size* rows, Size offset, Size d) const {
    Vec totals[Queries][Vectors];
    UNROLL for (int at = 0; at < Queries * Vectors; at++) {
      totals[at / Vectors][at % Vectors] = load(mixed + own[at / Vectors] * size + d + at % Vectors * kLanes) * kept[at / Vectors];
    }
    _Pragma("GCC unroll 1") for (int key = 0; key < kLanes; key++) {
      UNROLL for (int v = 0; v < Vectors; v++) {
        __builtin_prefetch(pages + (rows[kLanes + key] + offset) * size + d + v * kLanes, 0, 2);
        Vec features = load(pages + (rows[key] + offset) * size + d + v * kLanes);
        UNROLL for (int h = 0; h < Queries; h++) totals[h][v] += features * weights[h][key];
      }
    }
    UNROLL for (int at = 0; at < Queries * Vectors; at++) {
      store(mixed + own[at / Vectors] * size + d + at % Vectors * kLanes, totals[at / Vectors][at % Vectors]);
    }
  }

  static constexpr Size kFewTokens = 16;
};
