// The product of `matmul.h` for packed weights, with activations rounded to bytes and the sums taken in integers.
// A vector holds a word of each of several rows, so a token's result has the same bits whatever tokens go with it.
#pragma once

#include "matmul.h"
#include "rounded.h"

// A chunk of some rows, transposed. For each group, `factors` has the rows' scales and then their zero points.
struct BytePanel {
  ByteLevels levels;
  const Ints* codes;
  const Vec* factors[kChunk / 32];
  Size groups, group;
  // The next rows are prefetched at an even pace, in bytes for each word, so that memory never waits for the arithmetic.
  const uint8_t* ahead;
  Size pace;
};

constexpr int byte_tile_tokens(int vectors) { return kLanes < 16 ? 4 : vectors == 1 ? 8 : 6; }

template <class Form, int Vectors, int Tokens>
NOINLINE void multiply_byte_tile(Vec* totals, const Rounded* x, BytePanel& panel) {
  using Dot = typename Form::Dot;
  const ByteLevels levels = panel.levels;
  const Size pace = panel.pace;
  const uint8_t* ahead = panel.ahead;
  const Ints* codes = panel.codes;
  for (Size g = 0, k = 0; g < panel.groups; g++) {
    Ints sums[Tokens][Vectors];
    UNROLL for (int t = 0; t < Tokens; t++) {
      UNROLL for (int v = 0; v < Vectors; v++) sums[t][v] = (Dot::kCentre ? read<int32_t>(x[t].groups[g].start) : 0) + Ints{};
    }
    const Size end = k + panel.group;
    do {
      UNROLL for (int plane = 0; plane < Form::kPlanes; plane++, k += 4) {
        Ints w[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) w[v] = Form::levels(codes[v], plane, levels.table);
        UNROLL for (int t = 0; t < Tokens; t++) {
          Ints word = read<int32_t>(x[t].bytes + k) + Ints{};
          UNROLL for (int v = 0; v < Vectors; v++) sums[t][v] = Dot::add(sums[t][v], w[v], word);
        }
      }
      __builtin_prefetch(ahead);
      codes += Vectors, ahead += pace;
    } while (k < end);
    Vec scales[Vectors], shifts[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) {
      scales[v] = panel.factors[g][v];
      shifts[v] = levels.origin + Dot::kCentre - panel.factors[g][Vectors + v] * levels.per_unit;
    }
    UNROLL for (int t = 0; t < Tokens; t++) {
      auto group = x[t].groups[g];
      UNROLL for (int v = 0; v < Vectors; v++) {
        totals[t * Vectors + v] += (to_floats(Dot::widen(sums[t][v])) + shifts[v] * group.sum) * scales[v] * group.scale;
      }
    }
  }
  panel.ahead = ahead;
}

template <class Form, int Vectors, int Tokens = byte_tile_tokens(Vectors)>
INLINE void multiply_bytes(Vec* totals, const Rounded* x, Size tokens, BytePanel& panel) {
  for (; tokens >= Tokens; tokens -= Tokens, x += Tokens, totals += Tokens * Vectors) {
    multiply_byte_tile<Form, Vectors, Tokens>(totals, x, panel);
  }
  if constexpr (Tokens > 1) multiply_bytes<Form, Vectors, Tokens - 1>(totals, x, tokens, panel);
}

// With `Few` tokens, codes are unpacked where they are used, and fewer rows are read at a time, which suits the memory.
template <class Form, bool Few>
void multiply_rows(const Rounded* x, Size tokens, Size depth, const ByteLevels& levels, const Product& product,
                   Size begin, Size end) {
  constexpr int width = Few ? std::min(kLineWords, kTileColumns) : kTileColumns, vectors = width / kLanes;
  using Tile = std::conditional_t<Few, Form, PlainBytes<typename Form::Dot>>;
  thread_local Scratch factor_memory, total_memory;
  const Weights& w = product.weights;
  Rows factors{factor_memory.floats(2 * w.blocks * width), 2 * width};
  if (!w.zeros) std::fill(factors.data, factors[w.blocks], 0.f);
  Vec* totals = reinterpret_cast<Vec*>(total_memory.floats(tokens * width));
  Ints codes[kChunk / 4 / Form::kPlanes * vectors], bytes[kChunk / 4 * vectors];
  Size pace = ceil_div(4 * width * Tile::kPlanes, Form::kPlanes * ceil_div(tokens, byte_tile_tokens(vectors)));
  BytePanel panel{levels, Few ? codes : bytes, {}, 0, group_size(w, depth), nullptr, pace};
  for (Size row = begin; row < end; row += width) {
    Size rows = std::min<Size>(width, end - row);
    Blocks blocks = blocks_of<kInt8>(w, row, rows);
    transpose(blocks.scales, w.blocks, factors.data, factors.stride, rows, w.blocks);
    if (blocks.zeros) transpose(blocks.zeros, w.blocks, factors.data + width, factors.stride, rows, w.blocks);
    std::fill_n(totals, tokens * vectors, Vec{});
    panel.ahead = w.row(row + width);
    for (Size first = 0, block = 0, block_end = w.block; first < depth; first += kChunk) {
      Size count = std::min(kChunk, depth - first), words = count / 4 / Form::kPlanes;
      auto* stored = reinterpret_cast<const float*>(w.row(row) + first / Form::kPlanes);
      transpose(stored, w.row_bytes / 4, reinterpret_cast<float*>(codes), width, rows, words);
      for (Size word = 0; !Few && word < words; word++) {
        UNROLL for (int at = 0; at < Form::kPlanes * vectors; at++) {
          bytes[word * Form::kPlanes * vectors + at] = Form::levels(codes[word * vectors + at % vectors], at / vectors, levels.table);
        }
      }
      panel.groups = 0;
      for (Size k = first; k < first + count; k += panel.group) {
        if (k == block_end) block++, block_end += w.block;
        panel.factors[panel.groups++] = reinterpret_cast<Vec*>(factors[block]);
      }
      multiply_bytes<Tile, vectors>(totals, x + first / kChunk * tokens, tokens, panel);
    }
    for (Size t = 0; t < tokens; t++) std::memcpy(product.y + t * w.rows + row, totals + t * vectors, 4 * rows);
  }
}

template <class Form>
void multiply_rounded(const float* x, Size tokens, Size depth, const ByteLevels& levels, const std::vector<Product>& products) {
  thread_local Scratch memory;
  auto* rounded = reinterpret_cast<Rounded*>(memory.floats(ceil_div(depth, kChunk) * tokens * sizeof(Rounded) / 4));
  auto round = group_size(products[0].weights, depth) == 64 ? round_groups<Form, 64> : round_groups<Form, 32>;
  pool->run(ceil_div(tokens, 4), [&](Size run) {
    for (Size t = 4 * run; t < std::min(tokens, 4 * run + 4); t++) {
      for (Size k = 0; k < depth; k += kChunk)
        round(x + t * depth + k, std::min(kChunk, depth - k), levels.unit, rounded[k / kChunk * tokens + t]);
    }
  });
  bool few = tokens <= 16;
  Size step = few ? stream_step(products, 16) : std::min<Size>(256, stream_step(products, kTileColumns));
  for_row_runs(products, step, [&](const Product& product, Size begin, Size end) {
    (few ? multiply_rows<Form, true> : multiply_rows<Form, false>)(rounded, tokens, depth, levels, product, begin, end);
  });
}

// For codes of up to `kInt8` that fit the vectors.
inline void integer_matmul(const float* x, Size tokens, Size depth, const std::vector<Product>& products) {
  ByteLevels levels(products[0].weights);
  auto run = [&](auto form) { multiply_rounded<decltype(form)>(x, tokens, depth, levels, products); };
  switch (products[0].weights.type) {
    case kTable1: return run(ByteCodes<1>{});
    case kTable2: return run(ByteCodes<2>{});
    case kTable4: return levels.even ? run(ByteCodes<4>{}) : run(ByteCodes<4, false>{});
    default: return run(ByteCodes<8>{});
  }
}
