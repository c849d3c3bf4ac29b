// The two sides of an integer product: activations rounded to bytes in groups, and packed weights read as bytes.
#pragma once

#include "bytes.h"
#include "weights.h"

// A product takes this many features at a time, so that their weights stay in the first-level cache.
constexpr Size kChunk = 256;

// A group of activations has one scale. It lies within one block of weights.
inline Size group_size(const Weights& w, Size depth) { return depth % 64 == 0 && w.block % 64 == 0 ? 64 : 32; }

// One token's part of a chunk: x = scale * byte. A group's dot product begins at its `start`.
struct Rounded {
  int8_t bytes[kChunk];
  struct { float scale, sum; int16_t start[2]; } groups[kChunk / 32];
};

// A byte of codes holds several weights, and a shift and a mask give one plane of a word. The bytes go in that order.
template <class Form, int Group>
NOINLINE void round_groups(const float* x, Size count, float unit, Rounded& to) {
  for (Size g = 0; g < count / Group; g++, x += Group) {
    float scale = largest_magnitude(x, Group) / 127, inverse = 1 / std::max(scale, 1e-37f);
    int8_t natural[Group], sorted[Group];
    int32_t sum = 0, first_halves = 0;
    for (int k = 0; k < Group; k++) {
      float shifted = x[k] * inverse + kRounder;
      sum += natural[k] = int8_t(read<int32_t>(&shifted));
    }
    constexpr int run = 4 * Form::kPlanes;
    _Pragma("GCC unroll 64") for (int k = 0; k < Group; k++) sorted[k] = natural[k / run * run + k % 4 * Form::kPlanes + k % run / 4];
    for (int k = 0; k < Group; k++) first_halves += k & 2 ? 0 : sorted[k];
    std::memcpy(to.bytes + g * Group, sorted, Group);
    constexpr int centre = Form::Dot::kCentre;
    to.groups[g] = {scale * unit, float(sum), {int16_t(-centre * first_halves), int16_t(-centre * (sum - first_halves))}};
  }
}

// level = (origin + byte) * unit, where the byte is the code itself or, for uneven levels, an entry of `table`.
struct ByteLevels {
  float origin = -ByteDot::kBias, unit = 1, per_unit = 1;
  bool even = true;
  Ints table = {};

  explicit ByteLevels(const Weights& w) {
    if (w.type == kInt8) return;
    float step = w.table[1] - w.table[0], peak = 0;
    for (int code = 0; w.type == kTable4 && code < 16; code++) {
      even &= w.table[code] == w.table[0] + code * step;
      peak = std::max(peak, std::abs(w.table[code]));
    }
    // MXFP4's levels are whole halves, and stay exact. NF4's move by at most 0.4% of the largest.
    bool halves = std::all_of(w.table, w.table + 16, [](float level) { return 2 * level == std::round(2 * level); });
    unit = even ? step : halves ? 0.5f : peak / 127, per_unit = 1 / unit;
    if (even) origin = w.table[0] / unit;
    auto* entries = reinterpret_cast<uint8_t*>(&table);
    for (int at = 0; !even && at < kVectorBytes; at++) entries[at] = std::lround(w.table[at % 16] / unit) + ByteDot::kBias;
  }
};

template <int Bits, bool Even = true>
struct ByteCodes {
  static constexpr int kPlanes = 8 / Bits;
  using Dot = std::conditional_t<Bits < 8 && Even, NibbleDot, ByteDot>;

  static INLINE Ints levels(Ints codes, int plane, Ints table) {
    if constexpr (Bits == 8) return codes ^ int32_t(uint32_t(ByteDot::kBias) * kEachByte);
    Ints indices = codes >> (plane * Bits) & ((1 << Bits % 8) - 1) * kEachByte;
    return Even ? indices : look_up_bytes(table, indices);
  }
};

// Codes that have been turned into their levels already.
template <class Kind>
struct PlainBytes {
  static constexpr int kPlanes = 1;
  using Dot = Kind;
  static INLINE Ints levels(Ints bytes, int, Ints) { return bytes; }
};
