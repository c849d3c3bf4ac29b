// The two products of a linear layer's backward pass. Both sum along the rows of their right side.
#pragma once

#include "matmul.h"

// So many words of the sum at a time keep a strip of the right side in the second-level cache.
constexpr Size kDepthWords = 384, kGradientRows = 96, kGradientTokens = 256;

// Packs kStride columns, from row `row` on, into one word each. Pairs take two rows, with zeros past the last.
// `blocks` begin with those of `row`.
template <class Word, Codes Type>
INLINE void pack_columns(const Weights& w, Blocks blocks, Size row, Size column, float* words) {
  auto decode = [&](Size from, int v) {
    Decoder<Type> decoder(w.table, blocks, (from - row) * w.blocks + column / w.block);
    return decoder(w.row(from) + column * bits_of(Type) / 8, v * kLanes);
  };
  UNROLL for (int v = 0; v < kStride / kLanes; v++) {
    store(words + v * kLanes, Word::pair(decode(row, v), Word::kPerWord == 2 && row + 1 < w.rows ? decode(row + 1, v) : Vec{}));
  }
}

// Rows `first` and on of the right side, cut into strips [words][kTileColumns].
template <class Word, Codes Type>
const float* pack_strips(const Weights& w, Size columns, Size first, Size words) {
  thread_local Scratch memory;
  float* strips = memory.floats(ceil_div(columns, kTileColumns) * kTileColumns * words);
  pool->run(ceil_div(words, 32), [&](Size run) {
    for (Size word = run * 32; word < std::min(words, run * 32 + 32); word++) {
      Size row = first + word * Word::kPerWord;
      Blocks blocks = blocks_of<Type>(w, row, std::min<Size>(Word::kPerWord, w.rows - row));
      for (Size column = 0; column < columns; column += kStride) {
        float packed[kStride];
        constexpr int piece = std::min(kStride, kTileColumns);
        pack_columns<Word, Type>(w, blocks, row, column, packed);
        UNROLL for (Size at = column; at < column + kStride; at += piece) {
          float* strip = strips + at / kTileColumns * words * kTileColumns;
          std::memcpy(strip + word * kTileColumns + at % kTileColumns, packed + at - column, 4 * piece);
        }
      }
    }
  });
  return strips;
}

template <class Word>
void multiply_strips(Rows c, Strided panel, const float* strips, Size rows, Size columns, Size words, bool add) {
  for (Size column = 0; column < columns; column += kTileColumns) {
    Rows strip{const_cast<float*>(strips) + column * words, kTileColumns};
    multiply<Word>({c.data + column, c.stride}, panel, strip, rows, std::min<Size>(kTileColumns, columns - column), words, add);
  }
}

// Cuts a sum of `depth` values into even runs, and calls visit(first value, words).
template <class Word, class Visit>
void for_depth_runs(Size depth, const Visit& visit) {
  Size words = ceil_div(depth, Word::kPerWord);
  Size step = ceil_div(ceil_div(words, ceil_div(words, kDepthWords)), kStride) * kStride;
  for (Size word = 0; word < words; word += step) visit(word * Word::kPerWord, std::min(step, words - word));
}

// dx[tokens][columns] = the sum over all products of dy[tokens][rows] * weights[rows][columns]. Here `y` is dy.
template <class Word, Codes Type>
void input_gradient(float* dx, Size tokens, Size columns, const std::vector<Product>& products) {
  thread_local Scratch memory;
  // Each thread gets as many runs of tokens, and the runs differ by a tile at most.
  Size tiles = ceil_div(tokens, kTileRows);
  Size runs = std::min(tiles, ceil_div(tokens, kGradientTokens * pool->size) * pool->size);
  auto start = [&](Size run) { return std::min(tokens, run * tiles / runs * kTileRows); };
  bool add = false;
  for (const Product& product : products) {
    Size depth = product.weights.rows;
    for_depth_runs<Word>(depth, [&](Size first, Size words) {
      const float* strips = pack_strips<Word, Type>(product.weights, columns, first, words);
      Weights dy = as_weights(product.y + first, tokens, depth);
      pool->run(runs, [&](Size run) {
        Size top = start(run), count = start(run + 1) - top;
        Rows panel{memory.floats(count * (words + kLanes)), words + kLanes};
        for (Size t = 0; t < count; t++) unpack_row<Word, kFp32>(dy, top + t, words * Word::kPerWord, panel[t]);
        multiply_strips<Word>({dx + top * columns, columns}, panel, strips, count, columns, words, add);
      });
      add = true;
    });
  }
}

// dw[rows][columns] = dy[tokens][rows]^T * x[tokens][columns]. Here each product's `weights` read dy, and `y` is dw.
template <class Word>
void weight_gradient(const float* x, Size tokens, Size columns, const std::vector<Product>& products) {
  thread_local Scratch memory;
  for_depth_runs<Word>(tokens, [&](Size first, Size words) {
    const float* strips = pack_strips<Word, kFp32>(as_weights(x, tokens, columns), columns, first, words);
    for_row_runs(products, kGradientRows, [&](const Product& product, Size begin, Size end) {
      Weights dy = product.weights;
      dy.rows = tokens;
      Rows panel{memory.floats(words * kGradientRows), kGradientRows};
      for (Size word = 0; word < words; word++) {
        Size token = first + word * Word::kPerWord;
        for (Size row = begin; row < end; row += kStride) {
          UNROLL for (int line = 0; line < 2 * Word::kPerWord; line++) {
            __builtin_prefetch(dy.row(token + 8 + line / 2) + 4 * row + line % 2 * 64);
          }
          pack_columns<Word, kFp32>(dy, {}, token, row, panel[word] + row - begin);
        }
      }
      Rows dw{product.y + begin * columns, columns};
      multiply_strips<Word>(dw, Strided(panel).transposed(), strips, end - begin, columns, words, first > 0);
    });
  });
}
