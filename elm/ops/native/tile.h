// The register tile behind every large product: words of A are broadcast against vectors of B.
// A may have any strides, so weights, keys and values are used where they lie and never repacked.
#pragma once

#include "simd.h"

// A word is one float.
struct Floats {
  static constexpr int kPerWord = 1;
  static INLINE Vec add_product(Vec total, Vec a, Vec b) { return total + a * b; }
  static INLINE void pack(const float* from, Size count, float* to) { std::copy_n(from, count, to); }
  static INLINE Vec pair(Vec first, Vec) { return first; }
};

#if defined(ELM_AVX512) && defined(__AVX512BF16__)
#define ELM_BF16_UNITS
// A word is two neighbouring bf16 values.
struct Pairs {
  static constexpr int kPerWord = 2;
  static INLINE Vec add_product(Vec total, Vec a, Vec b) { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); }
  static INLINE void pack(const float* from, Size count, float* to) {
    for (Size at = 0; at < count; at += kLanes) _mm256_storeu_ps(to + at / 2, (__m256)_mm512_cvtneps_pbh(load(from + at)));
  }
  static INLINE Vec pair(Vec first, Vec second) {
    return (Vec)_mm512_permutexvar_epi16((Raw)(lanes() | (lanes() + 16) << 16), (Raw)_mm512_cvtne2ps_pbh(second, first));
  }
};
#else
using Pairs = Floats;
#endif

constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2, kTileColumns = kTileVectors * kLanes;

struct Strided {
  const float* data;
  Size row, step;
  Strided transposed() const { return {data, step, row}; }
};

struct Rows {
  float* data;
  Size stride;
  float* operator[](Size row) const { return data + row * stride; }
  operator Strided() const { return {data, stride, 1}; }
};

// Makes a row of words from each two rows of floats, with zeros past the last.
template <class Word>
void pair_rows(Strided from, Rows to, Size rows, Size columns) {
  for (Size r = 0; r < rows; r += 2, from.data += 2 * from.row) {
    for (Size c = 0; c < columns; c += kLanes)
      store(to[r / 2] + c, Word::pair(load(from.data + c), r + 1 < rows ? load(from.data + from.row + c) : Vec{}));
  }
}

template <class Word, int Height, int Vectors>
void multiply_tile(Rows c, Strided a, Rows b, Size depth, bool add) {
  Vec total[Height][Vectors];
  UNROLL for (int r = 0; r < Height; r++) {
    UNROLL for (int v = 0; v < Vectors; v++) total[r][v] = add ? load(c[r] + v * kLanes) : Vec{};
  }
  for (Size k = 0; k < depth; k++) {
    // Where A is a weight in main memory, the next tile's rows arrive while this one is multiplied.
    __builtin_prefetch(a.data + Height * (a.row + k), 0, 2);
    Vec column[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) column[v] = load(b[k] + v * kLanes);
    UNROLL for (int r = 0; r < Height; r++) {
      Vec word = (Vec)(read<int32_t>(a.data + r * a.row + k * a.step) + Ints{});
      UNROLL for (int v = 0; v < Vectors; v++) total[r][v] = Word::add_product(total[r][v], word, column[v]);
    }
  }
  UNROLL for (int r = 0; r < Height; r++) {
    UNROLL for (int v = 0; v < Vectors; v++) store(c[r] + v * kLanes, total[r][v]);
  }
}

template <class Word, int Vectors, int Height>
void multiply_strip(Rows c, Strided a, Rows b, Size rows, Size depth, bool add) {
  for (; rows >= Height; rows -= Height, c.data += Height * c.stride, a.data += Height * a.row) {
    multiply_tile<Word, Height, Vectors>(c, a, b, depth, add);
  }
  if constexpr (Height > 1) {
    if (rows) multiply_strip<Word, Vectors, (Height > 4 ? 4 : 1)>(c, a, b, rows, depth, add);
  }
}

// c[rows][columns] (+)= a[rows][depth] * b[depth][columns], where `columns` is a multiple of the lanes.
template <class Word = Floats, int Vectors = kTileVectors>
void multiply(Rows c, Strided a, Rows b, Size rows, Size columns, Size depth, bool add) {
  // A narrow tile is made taller, to keep enough sums in flight.
  constexpr int height = Vectors > 1 ? kTileRows : Word::kPerWord == 2 ? 12 : 8;
  for (; columns >= Vectors * kLanes; columns -= Vectors * kLanes) {
    multiply_strip<Word, Vectors, height>(c, a, b, rows, depth, add);
    c.data += Vectors * kLanes, b.data += Vectors * kLanes;
  }
  if constexpr (Vectors > 1) {
    if (columns) multiply<Word, Vectors / 2>(c, a, b, rows, columns, depth, add);
  }
}
