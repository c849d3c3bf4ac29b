// The two sides of an integer product: activations rounded to bytes in groups, and packed weights read as bytes.
#pragma once

#include "bytes.h"
#include "weights.h"

constexpr int kByteTileRows = 4;

// A group of activations has one scale. It lies within one block of weights.
inline Size group_size(const Weights& w, Size depth) { return depth % 64 == 0 && w.block % 64 == 0 ? 64 : 32; }

// x = scale * byte. `sums` gets the sum of each group's rounded values.
NOINLINE inline void round_groups(const float* x, Size depth, Size group, int8_t* bytes, float* scales, float* sums) {
  for (Size first = 0; first < depth; first += group) {
    int32_t total = 0;
    float scale = largest_magnitude(x + first, group) / 127, inverse = 1 / std::max(scale, 1e-37f);
    for (Size k = first; k < first + group; k++) {
      float shifted = x[k] * inverse + kRounder;
      total += bytes[k] = int8_t(read<int32_t>(&shifted));
    }
    *scales++ = scale;
    *sums++ = scale * total;
  }
}

// A byte of codes holds `Planes` weights, and a shift and a mask give one plane of a run of such bytes.
// This puts activations in that order.
template <int Planes, int Run>
NOINLINE void sort_by_plane(const int8_t* __restrict from, Size count, int8_t* __restrict to) {
  for (Size first = 0; first < count; first += Planes * Run) {
    for (int at = 0; at < Run; at++) {
      UNROLL for (int plane = 0; plane < Planes; plane++) to[first + plane * Run + at] = from[first + at * Planes + plane];
    }
  }
}

// level = origin + unit * byte, where the byte is the code itself or, for uneven levels, an entry of `table`.
struct ByteLevels {
  float origin, unit;
  bool even = true;
  Ints table = {};

  explicit ByteLevels(const Weights& w) : origin(-ByteDot::kBias), unit(1) {
    if (w.type == kInt8) return;
    origin = w.table[0], unit = w.table[1] - w.table[0];
    if (w.type != kTable4) return;
    float peak = 0;
    for (int code = 0; code < 16; code++) {
      even &= w.table[code] == origin + code * unit;
      peak = std::max(peak, std::abs(w.table[code]));
    }
    if (even) return;
    // MXFP4's levels are whole halves, and stay exact. NF4's move by at most 0.4% of the largest.
    bool halves = std::all_of(w.table, w.table + 16, [](float level) { return 2 * level == std::round(2 * level); });
    unit = halves ? 0.5f : peak / 127, origin = -ByteDot::kBias * unit;
    auto* entries = reinterpret_cast<uint8_t*>(&table);
    for (int at = 0; at < kVectorBytes; at++) entries[at] = std::lround(w.table[at % 16] / unit) + ByteDot::kBias;
  }
};

template <int Bits, bool Even = true>
struct ByteCodes {
  static constexpr int kPlanes = 8 / Bits;
  using Dot = std::conditional_t<Bits < 8 && Even, NibbleDot, ByteDot>;

  template <class Words>
  static INLINE Words plane(Words codes, int index) {
    if constexpr (Bits == 8) return codes ^ int32_t(uint32_t(ByteDot::kBias) * kEachByte);
    else return codes >> (index * Bits) & ((1 << Bits) - 1) * kEachByte;
  }

  static INLINE Ints levels(Ints plane, Ints table) { return Even ? plane : look_up_bytes(table, plane); }
};

// For each group of some rows: weight = scale * byte + offset. A vector or a tile may read past the end, into zeros.
struct GroupFactors {
  float *scales, *offsets;
  bool has_offsets;
};

// The bytes count as less by `centre`. The result lasts until the thread's next call.
NOINLINE inline GroupFactors group_factors(const Weights& w, const ByteLevels& levels, int centre, Size row, Size rows, Size depth) {
  thread_local Scratch memory;
  Size group = group_size(w, depth), groups = depth / group, count = rows * groups, room = count + kLanes + kByteTileRows * groups;
  float *scales = memory.floats(2 * room), *offsets = scales + room;
  float unit = levels.unit, origin = levels.origin + centre * unit;
  Blocks blocks = blocks_of<kInt8>(w, row, rows);
  if (w.blocks != groups) {
    for (Size r = 0, at = 0; r < rows; r++) {
      for (Size k = 0, end = w.block, block = r * w.blocks; k < depth; k += group, at++) {
        if (k == end) block++, end += w.block;
        scales[at] = blocks.scales[block];
        offsets[at] = blocks.offsets ? blocks.offsets[block] : 0;
      }
    }
    blocks = {scales, blocks.offsets ? offsets : nullptr};
  }
  for (Size at = 0; at < count; at++) offsets[at] = blocks.scales[at] * origin + (blocks.offsets ? blocks.offsets[at] : 0);
  for (Size at = 0; at < count; at++) scales[at] = blocks.scales[at] * unit;
  std::fill(scales + count, scales + room, 0.f);
  std::fill(offsets + count, offsets + room, 0.f);
  return {scales, offsets, blocks.offsets || origin != 0};
}
