// Vectors of floats in four forms: AVX-512, AVX2, NEON, and whatever the compiler makes of four lanes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define ELM_AVX512
#define X86(name) _mm512_##name
#include <immintrin.h>
using Raw = __m512i;
constexpr int kLanes = 16;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define ELM_AVX2
#define X86(name) _mm256_##name
#include <immintrin.h>
using Raw = __m256i;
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
INLINE Ints lanes() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}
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

// The first or the second halves of each four lanes of `a` and `b`, interleaved.
template <int Half>
INLINE Vec interleave(Vec a, Vec b) {
#ifdef X86
  return Half ? X86(unpackhi_ps)(a, b) : X86(unpacklo_ps)(a, b);
#else
  return Vec{a[2 * Half], b[2 * Half], a[2 * Half + 1], b[2 * Half + 1]};
#endif
}

// The even or the odd runs of four lanes in `a`, and then those in `b`.
template <int Odd>
INLINE Vec deal(Vec a, Vec b) {
#if defined(ELM_AVX512)
  return _mm512_shuffle_f32x4(a, b, Odd ? 0xdd : 0x88);
#elif defined(ELM_AVX2)
  return _mm256_permute2f128_ps(a, b, Odd ? 0x31 : 0x20);
#else
  return Odd ? b : a;
#endif
}

// Lane i is the sum of vector i.
INLINE Vec sums(const Vec (&vectors)[kLanes]) {
  Vec a[kLanes / 2];
  UNROLL for (int r = 0; r < kLanes / 2; r++) {
    Vec first = vectors[r / 2 * 4 + r % 2], second = vectors[r / 2 * 4 + r % 2 + 2];
    a[r] = interleave<0>(first, second) + interleave<1>(first, second);
  }
  UNROLL for (int r = 0; r < kLanes / 4; r++) a[r] = interleave<0>(a[2 * r], a[2 * r + 1]) + interleave<1>(a[2 * r], a[2 * r + 1]);
  UNROLL for (int r = 0; r < kLanes / 4 - 1; r++) a[kLanes / 4 + r] = deal<0>(a[2 * r], a[2 * r + 1]) + deal<1>(a[2 * r], a[2 * r + 1]);
  return a[kLanes / 2 - 2];
}

INLINE float largest(Vec v) {
  UNROLL for (int width = kLanes; width > 1; width /= 2)
    v = width > 4 ? larger(deal<0>(v, v), deal<1>(v, v)) : larger(interleave<0>(v, v), interleave<1>(v, v));
  return v[0];
}

// One square of `transpose`. Lanes change places within runs of four, and then the runs do.
INLINE void transpose_square(const float* from, Size from_stride, float* to, Size to_stride) {
  Vec a[kLanes], b[kLanes];
  UNROLL for (int r = 0; r < kLanes; r++, from += from_stride) a[r] = load(from);
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    UNROLL for (int r = 0; r < kLanes; r++) {
      int near = r / 4 * 4 + r % 4 / 2, far = r / 4 * 8 % kLanes + r % 4;
      if (round < 4) b[r] = r % 2 ? interleave<1>(a[near], a[near + 2]) : interleave<0>(a[near], a[near + 2]);
      else b[r] = r < kLanes / 2 ? deal<0>(a[far], a[(far + 4) % kLanes]) : deal<1>(a[far], a[(far + 4) % kLanes]);
    }
    UNROLL for (int r = 0; r < kLanes; r++) a[r] = b[r];
  }
  UNROLL for (int c = 0; c < kLanes; c++, to += to_stride) store(to, a[c]);
}

// to[c][r] = from[r][c]. It only moves words, so they may be pairs of bf16 or codes.
NOINLINE inline void transpose(const float* from, Size from_stride, float* to, Size to_stride, Size rows, Size columns) {
  if (rows < kLanes || columns < kLanes) {
    for (Size r = 0; r < rows; r++)
      for (Size c = 0; c < columns; c++) std::memcpy(to + c * to_stride + r, from + r * from_stride + c, 4);
    return;
  }
  // The last squares overlap those before them.
  for (Size r0 = 0; r0 < rows; r0 += kLanes) {
    for (Size c0 = 0; c0 < columns; c0 += kLanes) {
      Size r = std::min(r0, rows - kLanes), c = std::min(c0, columns - kLanes);
      transpose_square(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride);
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
