// The product of `matmul.h` for packed weights, with activations rounded to bytes and the sums taken in integers.
#pragma once

#include "matmul.h"
#include "rounded.h"

constexpr Size kFewRounded = kLanes == 16 ? 8 : 5, kFactorRows = 16, kByteRows = 48;

// A few tokens. Each has `depth` bytes in the order of the codes' planes, and `groups` scales and sums, padded with zeros.
struct RoundedTokens {
  int8_t* bytes;
  float *scales, *sums;
  Size depth, groups;
};

// One row of weights, whose `factors` begin with its own. `combined` has room for each token's scales.
template <class Form, int Group, int Tokens>
INLINE void dot_row(const RoundedTokens& x, Size token, const uint8_t* codes, Ints table, GroupFactors factors, float* combined,
                    float* y, Size y_stride) {
  using Dot = typename Form::Dot;
  constexpr int kSpan = kVectorBytes * Form::kPlanes, kStep = std::max(kSpan, Group);
  Vec total[Tokens] = {};
  for (Size g = 0; g < x.groups; g += kLanes) {
    UNROLL for (int t = 0; t < Tokens; t++) {
      Size own = (token + t) * x.groups + g;
      store(combined + t * x.groups + g, load(factors.scales + g) * load(x.scales + own));
      total[t] += load(factors.offsets + g) * load(x.sums + own);
    }
  }
  const int8_t* bytes = x.bytes + token * x.depth;
  _Pragma("GCC unroll 2") for (Size k = 0; k < x.depth; k += kStep, codes += kStep / Form::kPlanes, combined += kStep / Group) {
    __builtin_prefetch(codes + kPrefetchBytes);
    Ints sums[Tokens] = {};
    UNROLL for (int at = 0; at < kStep; at += kVectorBytes) {
      Ints stored = read<Ints>(codes + at / kSpan * kVectorBytes);
      Ints w = Form::levels(Form::plane(stored, at % kSpan / kVectorBytes), table);
      UNROLL for (int t = 0; t < Tokens; t++) sums[t] = Dot::add(sums[t], w, read<Ints>(bytes + t * x.depth + k + at));
    }
    UNROLL for (int t = 0; t < Tokens; t++) {
      Vec scales = splat(combined[t * x.groups]);
      if constexpr (kSpan > Group) {
        Vec next = load(combined + t * x.groups);
        UNROLL for (int lane = 0; lane < kLanes; lane++) scales[lane] = next[lane * 4 * Form::kPlanes / Group];
      }
      total[t] += to_floats(Dot::widen(sums[t])) * scales;
    }
  }
  UNROLL for (int t = 0; t < Tokens; t++) y[(token + t) * y_stride] = sum(total[t]);
}

template <class Form, int Group>
void stream_bytes(const RoundedTokens& x, Size tokens, Size depth, const ByteLevels& levels, const Product& product, Size begin,
                  Size end) {
  thread_local Scratch combined_memory, row_memory;
  const Weights& w = product.weights;
  Size groups = depth / Group, read_bytes = x.depth / Form::kPlanes;
  float* combined = combined_memory.floats(3 * x.groups + kLanes);
  for (Size first = begin; first < end; first += kFactorRows) {
    Size rows = std::min(kFactorRows, end - first);
    GroupFactors factors = group_factors(w, levels, 0, first, rows, depth);
    for (Size row = first; row < first + rows; row++, factors.scales += groups, factors.offsets += groups) {
      const uint8_t* codes = w.row(row);
      // A row's last vector reads on into the next row, and meets zeros. The last rows have no next one.
      if (read_bytes > (w.rows - row) * w.row_bytes) {
        codes = static_cast<uint8_t*>(std::memcpy(row_memory.floats(read_bytes / 4), codes, depth / Form::kPlanes));
      }
      Size t = 0;
      for (; t + 3 <= tokens; t += 3) dot_row<Form, Group, 3>(x, t, codes, levels.table, factors, combined, product.y + row, w.rows);
      for (; t < tokens; t++) dot_row<Form, Group, 1>(x, t, codes, levels.table, factors, combined, product.y + row, w.rows);
    }
  }
}

template <class Form>
void multiply_few_rounded(const float* x, Size tokens, Size depth, const ByteLevels& levels, const std::vector<Product>& products) {
  constexpr Size span = kVectorBytes * Form::kPlanes;
  thread_local Scratch memory;
  Size group = group_size(products[0].weights, depth), padded = ceil_div(depth, span) * span;
  Size groups = ceil_div(padded, group * kLanes) * kLanes, words = padded / 4, size = (tokens + 1) * words + 2 * tokens * groups;
  float* room = memory.floats(size);
  std::fill_n(room, size, 0.f);
  auto* natural = reinterpret_cast<int8_t*>(room);
  float* scales = room + (tokens + 1) * words;
  RoundedTokens rounded{natural + padded, scales, scales + tokens * groups, padded, groups};
  for (Size t = 0; t < tokens; t++) {
    round_groups(x + t * depth, depth, group, natural, rounded.scales + t * groups, rounded.sums + t * groups);
    sort_by_plane<Form::kPlanes, kVectorBytes>(natural, padded, rounded.bytes + t * padded);
  }
  for_row_runs(products, stream_step(products, kFactorRows), [&](const Product& product, Size begin, Size end) {
    (group == 64 ? stream_bytes<Form, 64> : stream_bytes<Form, 32>)(rounded, tokens, depth, levels, product, begin, end);
  });
}

// Many tokens, transposed so that a vector holds a word of each of several. `starts` are the totals that each group begins with.
struct ByteStrip {
  Rows words, scales, sums, starts;
  Size groups, group_words;

  ByteStrip(float* data, Size width, Size depth, Size group) : groups(depth / group), group_words(group / 4) {
    words = {data, width}, scales = {words[depth / 4], width}, sums = {scales[groups], width}, starts = {sums[groups], width};
  }
};

template <class Dot, int Vectors>
NOINLINE void multiply_byte_tile(Rows c, Rows panel, const float* scales, const ByteStrip& x, Size column) {
  const float *w = panel.data, *words = x.words.data + column;
  for (Size g = 0; g < x.groups; g++) {
    Ints total[kByteTileRows][Vectors];
    UNROLL for (int r = 0; r < kByteTileRows; r++) {
      UNROLL for (int v = 0; v < Vectors; v++) total[r][v] = Dot::kCentre ? read<Ints>(x.starts[g] + column + v * kLanes) : Ints{};
    }
    for (const float* end = w + x.group_words; w < end; w++, words += x.words.stride) {
      Ints tokens[Vectors];
      UNROLL for (int v = 0; v < Vectors; v++) tokens[v] = read<Ints>(words + v * kLanes);
      UNROLL for (int r = 0; r < kByteTileRows; r++) {
        Ints word = read<int32_t>(w + r * panel.stride) + Ints{};
        UNROLL for (int v = 0; v < Vectors; v++) total[r][v] = Dot::add(total[r][v], word, tokens[v]);
      }
    }
    UNROLL for (int v = 0; v < Vectors; v++) {
      Vec own = load(x.scales[g] + column + v * kLanes);
      UNROLL for (int r = 0; r < kByteTileRows; r++) {
        float* place = c[r] + column + v * kLanes;
        store(place, load(place) + to_floats(Dot::widen(total[r][v])) * own * scales[r * x.groups + g]);
      }
    }
  }
}

template <class Form>
NOINLINE void unpack_bytes(const uint8_t* __restrict codes, Size words, Ints table, int32_t* __restrict to) {
  for (Size word = 0; word < words / Form::kPlanes; word++) {
    UNROLL for (int p = 0; p < Form::kPlanes; p++) to[word * Form::kPlanes + p] = Form::plane(read<int32_t>(codes + 4 * word), p);
  }
  for (Size word = 0; word < words; word += kLanes) {
    Ints levels = Form::levels(read<Ints>(to + word), table);
    std::memcpy(to + word, &levels, sizeof levels);
  }
}

// Rounds one vector's worth of tokens into the columns of `strip` that begin at its data.
template <class Form>
void round_into_strip(const float* x, Size tokens, Size depth, Size group, const ByteStrip& strip) {
  using Dot = typename Form::Dot;
  thread_local Scratch memory;
  Size words = depth / 4, length = words + 2 * strip.groups;
  Rows rows{memory.floats(kLanes * length + words), length};
  auto* natural = reinterpret_cast<int8_t*>(rows[kLanes]);
  for (Size t = 0; t < tokens; t++) {
    round_groups(x + t * depth, depth, group, natural, rows[t] + words, rows[t] + words + strip.groups);
    sort_by_plane<Form::kPlanes, 4>(natural, depth, reinterpret_cast<int8_t*>(rows[t]));
  }
  std::fill(rows[tokens], rows[kLanes], 0.f);
  transpose(rows.data, length, strip.words.data, strip.words.stride, kLanes, length);
  for (Size g = 0; Dot::kCentre && g < strip.groups; g++) {
    Ints total = {};
    for (Size word = g * strip.group_words; word < (g + 1) * strip.group_words; word++) {
      total = Dot::add(total, Dot::kCentre * kEachByte + Ints{}, read<Ints>(strip.words[word]));
    }
    store(strip.starts[g], (Vec)-(Wrapping)total);
  }
}

template <class Form>
void multiply_many_rounded(const float* x, Size tokens, Size depth, const ByteLevels& levels, const std::vector<Product>& products) {
  using Dot = typename Form::Dot;
  thread_local Scratch strip_memory, panel_memory, sum_memory;
  Size group = group_size(products[0].weights, depth), groups = depth / group, words = depth / 4;
  Size width = std::min<Size>(kTileColumns, ceil_div(tokens, kLanes) * kLanes), strip_size = (words + 3 * groups) * width;
  float* strips = strip_memory.floats(ceil_div(tokens, width) * strip_size);
  auto strip_at = [&](Size token) { return ByteStrip(strips + token / width * strip_size + token % width, width, depth, group); };

  for_token_vectors(tokens, [&](Size first, Size count) {
    round_into_strip<Form>(x + first * depth, count, depth, group, strip_at(first));
  });

  for_row_runs(products, kByteRows, [&](const Product& product, Size begin, Size end) {
    const Weights& w = product.weights;
    // A cache line more keeps a tile's rows out of one another's cache sets.
    Size rows = end - begin, stride = words + kLineWords;
    Rows panel{panel_memory.floats(kByteRows * stride), stride}, sums{sum_memory.floats(kByteRows * width), width};
    for (Size r = 0; r < rows; r++) unpack_bytes<Form>(w.row(begin + r), words, levels.table, reinterpret_cast<int32_t*>(panel[r]));
    GroupFactors factors = group_factors(w, levels, Dot::kCentre, begin, rows, depth);
    for (Size first = 0; first < tokens; first += width) {
      ByteStrip strip = strip_at(first);
      Size count = std::min(width, tokens - first), columns = ceil_div(count, kLanes) * kLanes;
      multiply(sums, {factors.offsets, groups, 1}, strip.sums, rows, columns, factors.has_offsets ? groups : 0, false);
      for (Size r = 0; r < rows; r += kByteTileRows) {
        Rows c{sums[r], width}, part{panel[r], stride};
        const float* scales = factors.scales + r * groups;
        if (columns == kTileColumns) multiply_byte_tile<Dot, kTileVectors>(c, part, scales, strip, 0);
        else for (Size column = 0; column < columns; column += kLanes) multiply_byte_tile<Dot, 1>(c, part, scales, strip, column);
      }
      transpose(sums.data, width, product.y + first * w.rows + begin, w.rows, rows, count);
    }
  });
}

// For codes of up to `kInt8` that fit the vectors.
inline void integer_matmul(const float* x, Size tokens, Size depth, const std::vector<Product>& products) {
  ByteLevels levels(products[0].weights);
  auto run = [&](auto form) {
    using Form = decltype(form);
    (tokens <= kFewRounded ? multiply_few_rounded<Form> : multiply_many_rounded<Form>)(x, tokens, depth, levels, products);
  };
  switch (products[0].weights.type) {
    case kTable1: return run(ByteCodes<1>{});
    case kTable2: return run(ByteCodes<2>{});
    case kTable4: return levels.even ? run(ByteCodes<4>{}) : run(ByteCodes<4, false>{});
    default: return run(ByteCodes<8>{});
  }
}
