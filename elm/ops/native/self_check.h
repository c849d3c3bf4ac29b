// The products beside plain loops. Some forms of them have never run on their processors, so each is checked as it loads.
#pragma once

#include <numeric>
#include <random>

#include "integer_matmul.h"

// The largest error of a product, as a share of the largest result.
inline float product_error(Codes type, bool even, Size tokens, Size depth, Size block, bool rounded) {
  std::minstd_rand random(tokens + depth);
  auto signed_byte = [&] { return int(random() % 255) - 127; };
  Size rows = 22, bits = bits_of(type), blocks = ceil_div(depth, block);
  std::vector<uint8_t> codes(rows * depth * bits / 8);
  std::vector<uint8_t> zeros(rows * blocks);
  std::vector<float> table(16), scales(rows * blocks), x(tokens * depth), y(tokens * rows), row(depth);
  // Without one bit of each byte, the floats among these codes are finite and small.
  for (uint8_t& code : codes) code = random() & (type > kInt8 ? 0xbf : 0xff);
  for (int code = 0; code < 16; code++) table[code] = even ? (code & ((1 << std::min<Size>(bits, 4)) - 1)) - 1 : signed_byte() / 2.f;
  for (auto& zero : zeros) zero = random() % 4;
  for (float& scale : scales) scale = signed_byte();
  // Rounding leaves whole numbers as they are, if each group reaches 127.
  for (Size at = 0; at < tokens * depth; at++) x[at] = (at % 32 ? signed_byte() : 127) * (1 + at / 64 % 3 * (depth % 64 == 0));

  Weights w{codes.data(), rows, depth * bits / 8, 1, depth, type, table.data()};
  if (bits <= 8) w.blocks = blocks, w.block = block, w.scales = reinterpret_cast<uint8_t*>(scales.data());
  if (takes_zeros(type)) w.zeros = zeros.data();
  if (rounded) integer_matmul(x.data(), tokens, depth, {{w, y.data()}});
  else with_codes(type, [&](auto known) { matmul<known.value>(x.data(), tokens, depth, {{w, y.data()}}, false); });

  double error = 0, largest = 0;
  for (Size r = 0; r < rows; r++) {
    unpack_one_by_one(w, bits > 8 ? Blocks{} : packed_blocks(w, r, 1), r, depth, row.data());
    for (Size t = 0; t < tokens; t++) {
      double expected = std::inner_product(row.begin(), row.end(), &x[t * depth], 0.0), off = std::abs(y[t * rows + r] - expected);
      largest = std::max(largest, std::abs(expected));
      error = std::isnan(off) ? INFINITY : std::max(error, off);
    }
  }
  return error / largest;
}

inline bool products_are_right(bool rounded) {
  bool right = true;
  for (int type = kTable1; type <= (rounded ? kInt8 : kFp32); type++) {
    for (Size tokens : {4, kTileColumns + 3}) {
      for (Size block : {32, 128}) {
        for (bool even : {true, false}) {
          if (even || type == kTable4) right &= product_error(Codes(type), even, tokens, 64 + block, block, rounded) < 1e-5;
        }
      }
    }
  }
  return right;
}
