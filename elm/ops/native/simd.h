// Vectors of floats in four forms: AVX-512, AVX2, NEON, and whatever the compiler makes of four lanes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define ELM_AVX512
#include <immintrin.h>
constexpr int kLanes = 16;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define ELM_AVX2
#include <immintrin.h>
constexpr int kLanes = 8;
#elif defined(__aarch64__)
#define ELM_NEON
#include <arm_neon.h>
constexpr int kLanes = 4;
#else
constexpr int kLanes = 4;
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

using Size = int64_t;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }
INLINE Vec splat(float value) { return value - Vec{}; }
INLINE Vec choose(Ints mask, Vec yes, Vec no) { return mask ? yes : no; }
INLINE Vec larger(Vec a, Vec b) { return choose(a > b, a, b); }
constexpr Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }

// As integers, magnitudes keep their order, and a NaN is the largest. So it reaches a scale, and the result.
INLINE float largest_magnitude(const float* x, Size count) {
  int32_t largest = 0;
  for (Size at = 0; at < count; at++) largest = std::max(largest, read<int32_t>(x + at) & 0x7fffffff);
  return read<float>(&largest);
}

struct Bf16 {
  uint16_t bits;
  Bf16() = default;
  Bf16(float value) {
    uint32_t wide = read<uint32_t>(&value);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t wide = uint32_t{bits} << 16;
    return read<float>(&wide);
  }
};

#if defined(ELM_AVX512)
INLINE float sum(Vec v) { return _mm512_reduce_add_ps(v); }
INLINE Vec load(const int8_t* from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(from))); }
INLINE Vec load(const Bf16* from) { return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(read<__m256i>(from)), 16); }
#elif defined(ELM_AVX2)
INLINE float sum(Vec v) {
  __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}
INLINE Vec load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}
INLINE Vec load(const Bf16* from) { return (Vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(from)), 16); }
#elif defined(ELM_NEON)
INLINE float sum(Vec v) { return vaddvq_f32(v); }
INLINE int16x4_t widen_bytes(const void* from) { return vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))); }
INLINE Vec load(const int8_t* from) { return vcvtq_f32_s32(vmovl_s16(widen_bytes(from))); }
INLINE Vec load(const Bf16* from) { return (Vec)vshll_n_u16(read<uint16x4_t>(from), 16); }
#else
INLINE float sum(Vec v) { return (v[0] + v[1]) + (v[2] + v[3]); }
INLINE Vec load(const int8_t* p) { return Vec{float(p[0]), float(p[1]), float(p[2]), float(p[3])}; }
INLINE Vec load(const Bf16* p) { return Vec{p[0], p[1], p[2], p[3]}; }
#endif

// 1.5 * 2^23: adding it leaves the nearest integer in the low bits.
constexpr float kRounder = 12582912.f;

// Within 2 units of the last place, for x up to 88. Below -87 it gives 0.
INLINE Vec exp(Vec x) {
  Vec shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.f / 5040);
  for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + coefficient;
  return choose(x < -87.f, Vec{}, series * (Vec)(((Ints)shifted + 127) << 23));
}

INLINE Vec tanh(Vec x) {
  Vec decay = exp(-2.f * larger(x, -x)), far = (1.f - decay) / (1.f + decay), square = x * x;
  // The quotient loses its digits near zero, where a series keeps them.
  Vec near = x * (1.f + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835)))));
  return choose(square < 0.0625f, near, choose(x < 0.f, -far, far));
}

#ifdef ELM_AVX2
// Eight rows of four words become four rows of eight. The loads pair the halves, since shuffles across them are slow.
INLINE void transpose_8_by_4(const float* from, Size from_stride, float* to, Size to_stride) {
  Vec a[4];
  UNROLL for (int r = 0; r < 4; r++) {
    a[r] = _mm256_set_m128(_mm_loadu_ps(from + (r + 4) * from_stride), _mm_loadu_ps(from + r * from_stride));
  }
  UNROLL for (int round = 0; round < 2; round++) {
    Vec b[4] = {_mm256_unpacklo_ps(a[0], a[2]), _mm256_unpackhi_ps(a[0], a[2]),
                _mm256_unpacklo_ps(a[1], a[3]), _mm256_unpackhi_ps(a[1], a[3])};
    UNROLL for (int r = 0; r < 4; r++) a[r] = b[r];
  }
  UNROLL for (int c = 0; c < 4; c++) store(to + c * to_stride, a[c]);
}
#endif

// to[c][r] = from[r][c]. It only moves words, so they may be pairs of bf16.
inline void transpose(const float* from, Size from_stride, float* to, Size to_stride, Size rows, Size columns) {
  for (Size r0 = 0; r0 < rows; r0 += 16) {
    for (Size c0 = 0; c0 < columns; c0 += 16) {
      Size height = std::min<Size>(16, rows - r0), width = std::min<Size>(16, columns - c0);
      const float* source = from + r0 * from_stride + c0;
      float* target = to + c0 * to_stride + r0;
#ifdef ELM_AVX512
      // Four perfect shuffles of 16 rows transpose them.
      const Ints low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
      Vec a[16], b[16];
      UNROLL for (int r = 0; r < 16; r++) {
        a[r] = _mm512_maskz_loadu_ps(r < height ? (1 << width) - 1 : 0, source + r * from_stride);
      }
      UNROLL for (int round = 0; round < 4; round++) {
        UNROLL for (int r = 0; r < 8; r++) {
          b[2 * r] = _mm512_permutex2var_ps(a[r], (__m512i)low, a[r + 8]);
          b[2 * r + 1] = _mm512_permutex2var_ps(a[r], (__m512i)(low + 8), a[r + 8]);
        }
        UNROLL for (int r = 0; r < 16; r++) a[r] = b[r];
      }
      UNROLL for (int c = 0; c < 16; c++) {
        if (c < width) _mm512_mask_storeu_ps(target + c * to_stride, (1 << height) - 1, a[c]);
      }
#else
      Size r = 0;
#ifdef ELM_AVX2
      for (; r + 8 <= height && width % 4 == 0; r += 8) {
        for (Size c = 0; c < width; c += 4) {
          transpose_8_by_4(source + r * from_stride + c, from_stride, target + c * to_stride + r, to_stride);
        }
      }
#endif
      for (; r < height; r++)
        for (Size c = 0; c < width; c++) target[c * to_stride + r] = source[r * from_stride + c];
#endif
    }
  }
}

// The words of a cache line.
constexpr int kLineWords = 16;

// Aligned working memory that only grows. Each use declares its own, as `thread_local`.
class Scratch {
 public:
  float* floats(Size count) {
    if (Size(memory_.size()) * kLineWords < count) memory_.resize(ceil_div(count, kLineWords));
    return reinterpret_cast<float*>(memory_.data());
  }

 private:
  struct alignas(4 * kLineWords) Line {
    float words[kLineWords];
  };
  std::vector<Line> memory_;
};
