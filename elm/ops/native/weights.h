// Reading weights of 32, 16, 8, 4, 2 or 1 bits. Codes below 8 bits fill each byte from its lowest bit, and index a table.
#pragma once

#include "simd.h"

struct Weights {
  const uint8_t* codes;
  const float* scales;  // One for each `block` weights of a row. Floats have none.
  const float* table;   // 16 entries. A shorter table repeats, so that stray high bits of an index do no harm.
  Size rows, row_bytes, blocks, block;
  int bits;

  const uint8_t* row(Size index) const { return codes + index * row_bytes; }
  float scale(Size index, Size block_index) const { return bits > 8 ? 1 : scales[index * blocks + block_index]; }

  float at(Size index, Size k) const {
    const uint8_t* place = row(index) + k * bits / 8;
    if (bits > 8) return bits == 32 ? read<float>(place) : float(read<Bf16>(place));
    float level = bits == 8 ? int8_t(*place) : table[*place >> (k * bits % 8) & ((1 << bits) - 1)];
    return level * scale(index, k / block);
  }
};

inline Weights as_weights(const float* data, Size rows, Size columns) {
  return {reinterpret_cast<const uint8_t*>(data), nullptr, nullptr, rows, columns * 4, 1, columns, 32};
}

// Vector code reads this many weights at a time. Rows and blocks of other sizes are read one weight at a time.
constexpr int kStride = 32;

// Turns the codes of one block into weights.
template <int Bits>
class Decoder {
 public:
  Decoder() = default;
  INLINE Decoder(const float* table, float scale) : table_(table), scale_(splat(scale)) {
    if constexpr (Bits < 8 && kLanes > 4) levels_ = load(table) * scale_;
  }

  // The vector that starts `offset` weights after `codes`.
  INLINE Vec operator()(const uint8_t* codes, int offset) const {
    const uint8_t* place = codes + offset * Bits / 8;
    if constexpr (Bits == 32) return read<Vec>(place);
    else if constexpr (Bits == 16) return load(reinterpret_cast<const Bf16*>(place));
    else if constexpr (Bits == 8) return load(reinterpret_cast<const int8_t*>(place)) * scale_;
    else return look_up(place, offset);
  }

 private:
#if defined(ELM_AVX512)
  INLINE Vec look_up(const uint8_t* place, int) const {
    const Ints lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    if constexpr (Bits == 1) return _mm512_mask_blend_ps(read<uint16_t>(place), splat(levels_[0]), splat(levels_[1]));
    Ints index;
    if constexpr (Bits == 2) {
      index = (read<int32_t>(place) + Ints{}) >> (lane * 2);
    } else {
#ifdef __AVX512VBMI__
      index = (Ints)_mm512_multishift_epi64_epi8((__m512i)(lane * 4), _mm512_set1_epi64(read<int64_t>(place)));
#else
      index = (lane < 8 ? read<int32_t>(place) + Ints{} : read<int32_t>(place + 4) + Ints{}) >> (lane % 8 * 4);
#endif
    }
    return _mm512_permutexvar_ps((__m512i)index, levels_);
  }
#elif defined(ELM_AVX2)
  INLINE Vec look_up(const uint8_t* place, int) const {
    int32_t word = 0;
    std::memcpy(&word, place, Bits);
    Ints index = (word + Ints{}) >> (Ints{0, 1, 2, 3, 4, 5, 6, 7} * Bits);
    Vec low = _mm256_permutevar8x32_ps(levels_, (__m256i)index);
    if constexpr (Bits < 4) return low;
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(load(table_ + 8) * scale_, (__m256i)index), (Vec)(index << 28));
  }
#else
  INLINE Vec look_up(const uint8_t* place, int offset) const {
    int word = (Bits == 4 ? place[0] | place[1] << 8 : place[0]) >> (offset * Bits % 8);
    Vec levels;
    UNROLL for (int lane = 0; lane < kLanes; lane++) levels[lane] = table_[word >> (lane * Bits) & 15];
    return levels * scale_;
  }
#endif

  const float* table_;
  Vec scale_, levels_;
};
