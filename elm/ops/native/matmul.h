// y[tokens][rows] = x[tokens][depth] * weights[rows][depth]^T, straight from the stored weights.
#pragma once

#include "threads.h"
#include "tile.h"
#include "weights.h"

struct Product {
  Weights weights;
  float* y;
};

constexpr int kStreamRows = 4, kStreamTokens = 4;
// Up to this many tokens, or twice as many in bf16, each weight is decoded as it streams past. Then a token's result has
// the same bits whatever tokens go with it.
constexpr Size kFewTokens = 8;
constexpr Size kPanelRows = 96, kPrefetchBytes = 4096;
// So many words of a strip stay in the second-level cache while a panel's rows pass over them.
constexpr Size kStripWords = 896;

template <class Word, Codes Type, bool Offsets, int Tokens, int Height>
NOINLINE void stream_rows(Rows x, Size depth, const Weights& w, Blocks blocks, Size first, Size row, float* y) {
  constexpr int kStepBytes = kStride * bits_of(Type) / 8;
  Vec total[Height][Tokens] = {};
  const uint8_t *codes = w.row(first + row), *ahead = codes + kStreamRows * w.row_bytes + kPrefetchBytes;
  for (Size k = 0, block = 0; k < depth; block++) {
    Decoder<Word::kPerWord == 2 ? kFp32 : Type, Offsets> decode[Height];
    if constexpr (bits_of(Type) <= 8) {
      UNROLL for (int r = 0; r < Height; r++) decode[r] = {w.table, blocks, (row + r) * w.blocks + block};
      __builtin_prefetch(blocks.scales + 32 * w.blocks + block * kStreamRows);
    }
    for (Size end = std::min(depth, k + w.block); k < end; k += kStride, codes += kStepBytes, ahead += Height * kStepBytes) {
      UNROLL for (int line = 0; line < Height * kStepBytes; line += 64) __builtin_prefetch(ahead + line);
      UNROLL for (int at = 0; at < kStride / Word::kPerWord; at += kLanes) {
        UNROLL for (int r = 0; r < Height; r++) {
          Vec weight = decode[r](codes + r * w.row_bytes, at);
          UNROLL for (int t = 0; t < Tokens; t++)
            total[r][t] = Word::add_product(total[r][t], weight, load(x[t] + k / Word::kPerWord + at));
        }
      }
    }
  }
  UNROLL for (int at = 0; at < Tokens * Height; at++)
    y[at / Height * w.rows + first + row + at % Height] = sum(total[at % Height][at / Height]);
}

template <class Word, Codes Type, bool Offsets = false>
void stream(Rows x, Size tokens, Size depth, const Product& product, Size begin, Size end) {
  const Weights& w = product.weights;
  // Looking for offsets in each block would slow the narrowest formats by a quarter.
  if constexpr (takes_zeros(Type) && !Offsets) {
    if (w.zeros) return stream<Word, Type, true>(x, tokens, depth, product, begin, end);
  }
  for (Size first = begin, t; first < end; first += kStreamRows) {
    Blocks blocks = blocks_of<Type>(w, first, kStreamRows);
    auto take = [&](auto count) {
      constexpr int height = count > 2 && kLanes < 16 ? 2 : kStreamRows;
      for (; t + count <= tokens; t += count) {
        for (Size row = 0; row < kStreamRows; row += height) {
          stream_rows<Word, Type, Offsets, count, height>({x[t], x.stride}, depth, w, blocks, first, row, product.y + t * w.rows);
        }
      }
    };
    t = 0, take(std::integral_constant<int, kStreamTokens>{});
    take(std::integral_constant<int, 2>{}), take(std::integral_constant<int, 1>{});
  }
}

template <class Word>
INLINE void store_words(float* to, const Vec (&values)[kStride / kLanes]) {
  if constexpr (Word::kPerWord == 1) std::memcpy(to, values, sizeof values);
#ifdef ELM_BF16_UNITS
  else store(to, (Vec)_mm512_cvtne2ps_pbh(values[1], values[0]));
#endif
}

inline bool fits_vectors(const Weights& w, Size depth) { return depth % kStride == 0 && w.block % kStride == 0; }

NOINLINE inline void unpack_one_by_one(const Weights& w, Blocks blocks, Size row, Size depth, float* to) {
  for (Size k = 0; k < depth; k++) {
    to[k] = w.level(row, k);
    if (blocks.zeros) to[k] -= blocks.zeros[k / w.block];
    if (blocks.scales) to[k] *= blocks.scales[k / w.block];
  }
}

template <class Word, Codes Type>
void unpack_row(const Weights& w, Size row, Size depth, float* words) {
  Blocks blocks = blocks_of<Type>(w, row, 1);
  if constexpr (Word::kPerWord == 1) {
    if (!fits_vectors(w, depth)) {
      unpack_one_by_one(w, blocks, row, depth, words);
      return;
    }
  }
  for (Size k = 0, block = 0; k < depth; block++) {
    Decoder<Type> decode(w.table, blocks, block);
    for (Size end = std::min(depth, k + w.block); k < end; k += kStride) {
      const uint8_t* codes = w.row(row) + k * bits_of(Type) / 8;
      Vec values[kStride / kLanes];
      __builtin_prefetch(codes + kPrefetchBytes);
      if constexpr (Type == kFp32) __builtin_prefetch(codes + kPrefetchBytes + 64);
      UNROLL for (int v = 0; v < kStride / kLanes; v++) values[v] = decode(codes, v * kLanes);
      store_words<Word>(words + k / Word::kPerWord, values);
    }
  }
}

// Calls visit(product, begin, end) in parallel for runs of `step` rows that cover all products.
template <class Visit>
void for_row_runs(const std::vector<Product>& products, Size step, const Visit& visit) {
  Size count = 0;
  for (const Product& product : products) count += ceil_div(product.weights.rows, step);
  pool->run(count, [&](Size index) {
    const Product* product = products.data();
    for (Size runs; index >= (runs = ceil_div(product->weights.rows, step)); product++) index -= runs;
    visit(*product, index * step, std::min(product->weights.rows, (index + 1) * step));
  });
}

// Long runs keep the prefetch useful. A few for each thread even out their speeds.
inline Size stream_step(const std::vector<Product>& products, Size multiple) {
  Size rows = 0;
  for (const Product& product : products) rows += product.weights.rows;
  return std::min<Size>(1024, ceil_div(rows, pool->size * 4 * multiple) * multiple);
}

// Calls visit(first, count) in parallel for each vector's worth of tokens. Tokens lie side by side in a strip,
// so a thread takes a whole cache line of them, or two would pass every line back and forth.
template <class Visit>
void for_token_vectors(Size tokens, const Visit& visit) {
  pool->run(ceil_div(tokens, kLineWords), [&](Size line) {
    for (Size first = line * kLineWords; first < std::min(tokens, (line + 1) * kLineWords); first += kLanes) {
      visit(first, std::min<Size>(kLanes, tokens - first));
    }
  });
}

// Many tokens: they are transposed once into strips, so that a vector holds one feature of several tokens.
template <class Word, Codes Type>
void multiply_panels(const float* x, Size tokens, Size depth, const std::vector<Product>& products) {
  Size words = depth / Word::kPerWord, strips = ceil_div(tokens, kTileColumns);
  Size width = std::min<Size>(kTileColumns, ceil_div(tokens, kLanes) * kLanes);
  // A single strip waits for the weights to arrive, which they do fastest in whole rows.
  Size run = strips == 1 ? words : ceil_div(words, ceil_div(words, kStripWords));
  thread_local Scratch strip_memory, row_memory, panel_memory, sum_memory;
  float* packed = strip_memory.floats(strips * words * width);

  for_token_vectors(tokens, [&](Size first, Size count) {
    Weights source = as_weights(x, tokens, depth);
    Rows rows{row_memory.floats(kLanes * words), words};
    for (Size t = 0; t < count; t++) unpack_row<Word, kFp32>(source, first + t, depth, rows[t]);
    std::fill(rows[count], rows[kLanes], 0.f);
    transpose(rows.data, words, packed + first / width * words * width + first % width, width, kLanes, words);
  });

  for_row_runs(products, kPanelRows, [&](const Product& product, Size begin, Size end) {
    const Weights& w = product.weights;
    Rows panel{panel_memory.floats(kPanelRows * words), words}, sums{sum_memory.floats(kPanelRows * width), width};
    // Weights that are words already are used where they lie.
    if (bits_of(Type) * Word::kPerWord == 32) panel.data = reinterpret_cast<float*>(const_cast<uint8_t*>(w.row(begin)));
    else for (Size row = begin; row < end; row++) unpack_row<Word, Type>(w, row, depth, panel[row - begin]);
    for (Size strip = 0; strip < strips; strip++) {
      Size count = std::min(width, tokens - strip * width), columns = ceil_div(count, kLanes) * kLanes;
      for (Size word = 0; word < words; word += run) {
        Rows part{panel.data + word, words}, features{packed + (strip * words + word) * width, width};
        multiply<Word>(sums, part, features, end - begin, columns, std::min(run, words - word), word > 0);
      }
      transpose(sums.data, width, product.y + strip * width * w.rows + begin, w.rows, end - begin, count);
    }
  });
}

template <Codes Type>
void matmul(const float* x, Size tokens, Size depth, const std::vector<Product>& products, bool in_bf16) {
  bool vectors = fits_vectors(products[0].weights, depth), whole_tiles = true;
  for (const Product& product : products) whole_tiles &= product.weights.rows % kStreamRows == 0;
  using Narrow = std::conditional_t<Type == kBf16, Pairs, Floats>;
  if (tokens > kFewTokens * (in_bf16 ? Narrow::kPerWord : 1) || !vectors || !whole_tiles) {
    return (in_bf16 && vectors ? multiply_panels<Pairs, Type> : multiply_panels<Floats, Type>)(x, tokens, depth, products);
  }
  thread_local Scratch memory;
  Rows words{memory.floats(tokens * (depth + kLineWords)), depth + kLineWords};
  for (Size t = 0; t < tokens; t++) (in_bf16 ? Narrow::pack : Floats::pack)(x + t * depth, depth, words[t]);
  for_row_runs(products, stream_step(products, kStreamRows), [&](const Product& product, Size begin, Size end) {
    (in_bf16 ? stream<Narrow, Type> : stream<Floats, Type>)(words, tokens, depth, product, begin, end);
  });
}
