// y[token] += x[token] * a^T * b, where each token has the rows of a and b that belong to its adapter.
#pragma once

#include "threads.h"

// The sizes of a task. Its tokens share one adapter, whose rows are then read from memory once.
constexpr Size kLoraTokens = 32, kLoraRanks = 16, kLoraColumns = 1024;
constexpr int kLoraRows = kLanes == 16 ? 4 : 2;

// Calls visit(step, at) for steps that cover [begin, end): of `Step`, and then of its halves. `step` is a constant.
template <int Step, class Visit>
INLINE void in_steps(Size begin, Size end, const Visit& visit) {
  for (; begin + Step <= end; begin += Step) visit(std::integral_constant<int, Step>{}, begin);
  if constexpr (Step > 1) in_steps<Step / 2>(begin, end, visit);
}

template <class T>
struct MultiLora {
  const float* x;
  const T *a, *b;  // [ranks][inputs] and [ranks][outputs]
  const int32_t *ids, *starts;
  float* y;
  Size tokens, inputs, outputs, adapters;

  void run() const {
    std::vector<Size> order;
    Size highest = 0;
    for (Size token = 0; token < tokens; token++) {
      if (rank_of(ids[token])) order.push_back(token);
      highest = std::max(highest, rank_of(ids[token]));
    }
    std::stable_sort(order.begin(), order.end(), [&](Size one, Size other) { return ids[one] < ids[other]; });
    thread_local Scratch scratch;
    float* inner = scratch.floats(order.size() * highest);
    std::vector<Task> shrinks, expands;
    for (Size begin = 0, end = 0; begin < Size(order.size()); begin = end) {
      Size id = ids[order[begin]], rank = rank_of(id);
      while (end < Size(order.size()) && end - begin < kLoraTokens && ids[order[end]] == id) end++;
      Group group{&order[begin], end - begin, starts[id], rank, inner + begin * highest};
      for (Size at = 0; at < rank; at += kLoraRanks) shrinks.push_back({group, at, std::min(rank, at + kLoraRanks)});
      for (Size at = 0; at < outputs; at += kLoraColumns) expands.push_back({group, at, std::min(outputs, at + kLoraColumns)});
    }
    pool->run(shrinks.size(), [&](Size index) {
      const Task& task = shrinks[index];
      in_steps<4>(0, task.group.count, [&](auto count, Size token) {
        in_steps<kLoraRows>(task.begin, task.end, [&](auto rows, Size row) {
          shrink<decltype(count)::value, decltype(rows)::value>(task.group, token, row);
        });
      });
    });
    pool->run(expands.size(), [&](Size index) {
      const Task& task = expands[index];
      in_steps<4>(0, task.group.count, [&](auto count, Size token) {
        in_steps<kLoraRows>(0, task.group.rank, [&](auto rows, Size row) {
          expand<decltype(count)::value, decltype(rows)::value>(task, token, row);
        });
      });
    });
  }

  struct Group {
    const Size* tokens;
    Size count, first_row, rank;
    float* inner;  // [count][rank]
  };

  // A group with some of its ranks, or some of the outputs.
  struct Task {
    Group group;
    Size begin, end;
  };

  Size rank_of(Size id) const { return starts[id + 1] - starts[id]; }

  template <int Tokens, int Rows>
  NOINLINE void shrink(const Group& group, Size token, Size row) const {
    const Size depth = inputs, whole = depth - depth % kLanes;
    const T* weights = a + (group.first_row + row) * depth;
    const float* features[Tokens];
    UNROLL for (int t = 0; t < Tokens; t++) features[t] = x + group.tokens[token + t] * depth;
    Vec total[Rows][Tokens] = {};
    for (Size k = 0; k < whole; k += kLanes) {
      UNROLL for (int r = 0; r < Rows; r++) {
        __builtin_prefetch(weights + (Rows + r) * depth + k);
        Vec weight = load(weights + r * depth + k);
        UNROLL for (int t = 0; t < Tokens; t++) total[r][t] += weight * load(features[t] + k);
      }
    }
    UNROLL for (int t = 0; t < Tokens; t++) {
      UNROLL for (int r = 0; r < Rows; r++) {
        float value = sum(total[r][t]);
        for (Size k = whole; k < depth; k++) value += float(weights[r * depth + k]) * features[t][k];
        group.inner[(token + t) * group.rank + row + r] = value;
      }
    }
  }

  template <int Tokens, int Rows>
  NOINLINE void expand(const Task& task, Size token, Size row) const {
    const Group& group = task.group;
    const Size width = outputs, end = task.end;
    const T* weights = b + (group.first_row + row) * width;
    float* sums[Tokens];
    Vec factors[Tokens][Rows];
    UNROLL for (int t = 0; t < Tokens; t++) {
      sums[t] = y + group.tokens[token + t] * width;
      UNROLL for (int r = 0; r < Rows; r++) factors[t][r] = splat(group.inner[(token + t) * group.rank + row + r]);
    }
    Size column = task.begin;
    for (; column + kLanes <= end; column += kLanes) {
      Vec weight[Rows];
      UNROLL for (int r = 0; r < Rows; r++) {
        __builtin_prefetch(weights + (Rows + r) * width + column);
        weight[r] = load(weights + r * width + column);
      }
      UNROLL for (int t = 0; t < Tokens; t++) {
        Vec total = load(sums[t] + column);
        UNROLL for (int r = 0; r < Rows; r++) total += factors[t][r] * weight[r];
        store(sums[t] + column, total);
      }
    }
    for (; column < end; column++)
      for (int t = 0; t < Tokens; t++)
        for (int r = 0; r < Rows; r++) sums[t][column] += factors[t][r][0] * float(weights[r * width + column]);
  }
};
