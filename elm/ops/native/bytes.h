// Vectors of bytes. A lane holds a word of four, and a dot product sums a word of weights times a word of activations.
#pragma once

#include "simd.h"

typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));
typedef uint16_t Wrapping __attribute__((vector_size(sizeof(Ints))));
constexpr int kVectorBytes = sizeof(Ints);
constexpr int32_t kEachByte = 0x01010101;

INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }

// Each byte of `indices`, which is below 16, chooses one of `table`. The table repeats to fill a vector.
INLINE Ints look_up_bytes(Ints table, Ints indices) {
#if defined(X86)
  return (Ints)X86(shuffle_epi8)((Raw)table, (Raw)indices);
#elif defined(ELM_NEON)
  return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  auto *entries = reinterpret_cast<uint8_t*>(&table), *bytes = reinterpret_cast<uint8_t*>(&indices);
  for (int at = 0; at < kVectorBytes; at++) bytes[at] = entries[bytes[at]];
  return indices;
#endif
}

// There are two kinds of dot product. `ByteDot` takes signed weights plus its `kBias`, and `NibbleDot` weights from 0 to 15.
// Activations are from -127 to 127. `widen` turns a running total into one 32-bit sum for each lane.
#if (defined(ELM_AVX512) && defined(__AVX512VNNI__)) || (defined(ELM_AVX2) && defined(__AVXVNNI__))
struct ByteDot {
  static constexpr int kBias = 128, kCentre = 0;
  static INLINE Ints add(Ints total, Ints w, Ints x) {
#ifdef ELM_AVX512
    return (Ints)_mm512_dpbusd_epi32((Raw)total, (Raw)w, (Raw)x);
#else
    return (Ints)_mm256_dpbusd_avx_epi32((Raw)total, (Raw)w, (Raw)x);
#endif
  }
  static INLINE Ints widen(Ints total) { return total; }
};
using NibbleDot = ByteDot;
#elif defined(ELM_NEON) && defined(__ARM_FEATURE_DOTPROD)
struct ByteDot {
  static constexpr int kBias = 0, kCentre = 0;
  static INLINE Ints add(Ints total, Ints w, Ints x) { return vdotq_s32(total, (int8x16_t)w, (int8x16_t)x); }
  static INLINE Ints widen(Ints total) { return total; }
};
using NibbleDot = ByteDot;
#else
#ifdef X86
INLINE Wrapping pair_sums(Ints w, Ints x) { return (Wrapping)X86(maddubs_epi16)((Raw)w, (Raw)x); }
INLINE Ints lane_sums(Ints pairs) { return (Ints)X86(madd_epi16)((Raw)pairs, X86(set1_epi16)(1)); }

// x86 multiplies unsigned by signed bytes, so each weight's sign moves to its activation.
INLINE Wrapping signed_pair_sums(Ints w, Ints x) {
#ifdef ELM_AVX512
  Raw flipped = _mm512_mask_sub_epi8((Raw)x, _mm512_movepi8_mask((Raw)w), Raw{}, (Raw)x);
#else
  Raw flipped = _mm256_sign_epi8((Raw)x, (Raw)w);
#endif
  return pair_sums((Ints)X86(abs_epi8)((Raw)w), (Ints)flipped);
}
#else
INLINE Wrapping pair_sums(Ints w, Ints x) {
  auto low = [](Ints bytes) { return (Shorts)((Wrapping)bytes << 8) >> 8; };
  return (Wrapping)(low(w) * low(x) + ((Shorts)w >> 8) * ((Shorts)x >> 8));
}
INLINE Ints lane_sums(Ints pairs) { return (pairs << 16 >> 16) + (pairs >> 16); }
INLINE Wrapping signed_pair_sums(Ints w, Ints x) { return pair_sums(w, x); }
#endif

struct ByteDot {
  static constexpr int kBias = 0, kCentre = 0;
  static INLINE Ints add(Ints total, Ints w, Ints x) { return total + lane_sums((Ints)signed_pair_sums(w, x)); }
  static INLINE Ints widen(Ints total) { return total; }
};

// Its totals have 16 bits, and hold eight steps. They hold sixteen if they start at what makes each weight less by `kCentre`.
struct NibbleDot {
  static constexpr int kCentre = 8;
  static INLINE Ints add(Ints total, Ints w, Ints x) { return (Ints)((Wrapping)total + pair_sums(w, x)); }
  static INLINE Ints widen(Ints total) { return lane_sums(total); }
};
#endif
