// Reading weights of 32, 16, 8, 4, 2 or 1 bits. Codes below 8 bits fill each byte from its lowest bit, and index a table.
// A packed weight is its block's scale times its level, less the block's zero point if it has one.
#pragma once

#include <array>

#include "simd.h"

enum Codes { kTable1, kTable2, kTable4, kInt8, kFp8, kBf16, kFp32 };
enum Scales { kFp32s, kBf16s, kFp16s, kE8M0s, kInt8s, kSixteenths };

constexpr int bits_of(Codes type) { return type <= kInt8 ? 1 << type : 8 << (type - kFp8); }
constexpr bool takes_zeros(Codes type) { return type >= kTable2 && type <= kInt8; }

// Calls `visit` with `type` as a constant.
template <Codes Type = kFp32, class Visit>
void with_codes(Size type, const Visit& visit) {
  if (type == Type) visit(std::integral_constant<Codes, Type>{});
  else if constexpr (Type > kTable1) with_codes<Codes(Type - 1)>(type, visit);
}

// A finite float of `Bits` bits. Its subnormals go through an integer, since XLA's threads flush those of fp32.
template <int Bits, int Mantissa>
INLINE float widen(int32_t code) {
  constexpr int bias = (1 << (Bits - Mantissa - 2)) - 1;
  int32_t magnitude = code & ((1 << (Bits - 1)) - 1), normal = (magnitude << (23 - Mantissa)) + ((127 - bias) << 23);
  float small = magnitude * (1.f / (1 << (bias + Mantissa - 1)));
  // Masks in place of branches let the compiler vectorise a loop of these.
  int32_t is_small = -(magnitude < 1 << Mantissa);
  uint32_t wide = (read<int32_t>(&small) & is_small) | (normal & ~is_small) | uint32_t(code >> (Bits - 1)) << 31;
  return read<float>(&wide);
}

// For a run of blocks: weight = (level - zero) * scale. Without zero points, `zeros` is null.
struct Blocks {
  const float *scales, *zeros;
};

struct Weights {
  const uint8_t* codes;
  Size rows, row_bytes, blocks, block;
  Codes type;
  const float* table = nullptr;     // 16 entries. A shorter table repeats, so that stray high bits of an index do no harm.
  const uint8_t* scales = nullptr;  // One for each `block` weights of a row. Floats of 16 and 32 bits have none.
  const uint8_t* zeros = nullptr;
  Scales scale_type = kFp32s, zero_type = kInt8s;

  const uint8_t* row(Size index) const { return codes + index * row_bytes; }

  float level(Size index, Size k) const {
    int bits = bits_of(type);
    const uint8_t* place = row(index) + k * bits / 8;
    if (bits > 8) return bits == 32 ? read<float>(place) : float(read<Bf16>(place));
    if (bits == 8) return type == kFp8 ? widen<8, 3>(*place) : int8_t(*place);
    return table[*place >> (k * bits % 8) & ((1 << bits) - 1)];
  }
};

inline Weights as_weights(const float* data, Size rows, Size columns) {
  return {reinterpret_cast<const uint8_t*>(data), rows, columns * 4, 1, columns, kFp32};
}

constexpr Size kPrefetchScales = 512;

// The blocks of a few rows in fp32, so that no inner loop depends on how they are stored. They last until the thread's next call.
NOINLINE inline Blocks packed_blocks(const Weights& w, Size row, Size rows) {
  thread_local Scratch scale_memory, zero_memory;
  Size first = row * w.blocks, count = rows * w.blocks;
  auto in_fp32 = [&](const uint8_t* bytes, Scales type, Scratch& memory) -> const float* {
    auto widened = [&](auto* stored, auto convert) {
      float* values = memory.floats(count);
      for (Size at = 0; at < count; at += 64 / sizeof *stored) __builtin_prefetch(stored + first + count + kPrefetchScales + at, 0, 2);
      for (Size at = 0; at < count; at++) values[at] = convert(stored[first + at]);
      return values;
    };
    auto shifted = [](uint32_t wide) { return read<float>(&wide); };
    auto* halves = (const uint16_t*)bytes;
    switch (type) {
      case kBf16s: return widened(halves, [&](uint32_t code) { return shifted(code << 16); });
      case kFp16s: return widened(halves, [](int32_t code) { return widen<16, 10>(code); });
      case kE8M0s: return widened(bytes, [&](uint32_t code) { return shifted(code << 23); });
      case kInt8s: return widened(bytes, [](int8_t code) { return code; });
      case kSixteenths: return widened(bytes, [](float code) { return code / 16; });
      default: return (const float*)bytes + first;
    }
  };
  return {in_fp32(w.scales, w.scale_type, scale_memory), w.zeros ? in_fp32(w.zeros, w.zero_type, zero_memory) : nullptr};
}

template <Codes Type>
INLINE Blocks blocks_of(const Weights& w, Size row, Size rows) {
  if constexpr (bits_of(Type) > 8) return {};
  if (w.scale_type != kFp32s || w.zeros) return packed_blocks(w, row, rows);
  return {reinterpret_cast<const float*>(w.scales) + row * w.blocks, nullptr};
}

// Vector code reads this many weights at a time. Rows and blocks of other sizes are read one weight at a time.
constexpr int kStride = 32;

// Turns the codes of one block into weights. Without `Offsets` it assumes that there are none.
template <Codes Type, bool Offsets = true>
class Decoder {
  static constexpr int Bits = bits_of(Type);

 public:
  Decoder() = default;
  INLINE Decoder(const float* table, Blocks blocks, Size block) : table_(table) {
    if constexpr (Bits <= 8) {
      scale_ = splat(blocks.scales[block] * (Type == kFp8 ? kFp8Unit : 1));
      if constexpr (Offsets) offset_ = splat(blocks.zeros ? -blocks.zeros[block] * blocks.scales[block] : 0);
    }
    if constexpr (Bits < 8 && kLanes > 4) levels_ = scaled(load(table));
  }

  // The vector that starts `offset` weights after `codes`.
  INLINE Vec operator()(const uint8_t* codes, int offset) const {
    const uint8_t* place = codes + offset * Bits / 8;
    if constexpr (Type == kFp32) return read<Vec>(place);
    else if constexpr (Type == kBf16) return load(reinterpret_cast<const Bf16*>(place));
    else if constexpr (Type == kFp8) return load_fp8(place) * scale_;
    else if constexpr (Type == kInt8) return scaled(load(reinterpret_cast<const int8_t*>(place)));
    else return look_up(place, offset);
  }

 private:
  INLINE Vec scaled(Vec levels) const {
    if constexpr (Offsets) return levels * scale_ + offset_;
    else return levels * scale_;
  }

  // An E4M3 code whose bits are moved into an fp16's places reads as its value over 256, subnormals included.
#if defined(ELM_AVX512) || defined(ELM_AVX2) || defined(ELM_NEON)
  static constexpr float kFp8Unit = 256;
#else
  static constexpr float kFp8Unit = 1;
#endif

#if defined(ELM_AVX512)
  static INLINE Vec load_fp8(const uint8_t* place) {
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(place)), 7);
    return _mm512_cvtph_ps(halves & _mm256_set1_epi16(~0x4000));
  }

  INLINE Vec look_up(const uint8_t* place, int) const {
    const Ints lane = lanes();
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
  static INLINE Vec load_fp8(const uint8_t* place) {
    __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(place))), 7);
    return _mm256_cvtph_ps(halves & _mm_set1_epi16(~0x4000));
  }

  INLINE Vec look_up(const uint8_t* place, int) const {
    int32_t word = 0;
    std::memcpy(&word, place, Bits);
    Ints index = (word + Ints{}) >> (Ints{0, 1, 2, 3, 4, 5, 6, 7} * Bits);
    Vec low = _mm256_permutevar8x32_ps(levels_, (__m256i)index);
    if constexpr (Bits < 4) return low;
    return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(scaled(load(table_ + 8)), (__m256i)index), (Vec)(index << 28));
  }
#elif defined(ELM_NEON)
  static INLINE Vec load_fp8(const uint8_t* place) {
    return vcvt_f32_f16((float16x4_t)(vshl_n_s16(widen_bytes(place), 7) & vdup_n_s16(~0x4000)));
  }

  // The table is 64 bytes, and each lane asks for the four of its level.
  INLINE Vec look_up(const uint8_t* place, int offset) const {
    int word = (Bits == 4 ? read<uint16_t>(place) : place[0]) >> (offset * Bits % 8);
    Ints index = (word + Ints{}) >> (Ints{0, 1, 2, 3} * Bits) & 15;
    uint8x16x4_t table = vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table_));
    return scaled((Vec)vqtbl4q_u8(table, (uint8x16_t)(index * 0x04040404 + 0x03020100)));
  }
#else
  static inline const std::array<float, 256> kFp8Levels = [] {
    std::array<float, 256> levels;
    for (int code = 0; code < 256; code++) levels[code] = widen<8, 3>(code);
    return levels;
  }();

  static INLINE Vec load_fp8(const uint8_t* p) {
    return Vec{kFp8Levels[p[0]], kFp8Levels[p[1]], kFp8Levels[p[2]], kFp8Levels[p[3]]};
  }

  INLINE Vec look_up(const uint8_t* place, int offset) const {
    int word = (Bits == 4 ? place[0] | place[1] << 8 : place[0]) >> (offset * Bits % 8);
    Vec levels;
    UNROLL for (int lane = 0; lane < kLanes; lane++) levels[lane] = table_[word >> (lane * Bits) & 15];
    return scaled(levels);
  }
#endif

  const float* table_;
  Vec scale_, offset_, levels_;
};
