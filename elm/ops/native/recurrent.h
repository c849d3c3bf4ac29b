// Gated linear attention, a token at a time, as `step` in recurrent/chunk.py defines it. A head's state stays in cache.
#pragma once

#include "threads.h"

// [tokens][heads][...], as inputs or as their gradients.
struct Gated {
  float *q, *k, *v, *log_decay;
  float* beta;  // Null without the delta rule.
};

struct Recurrence {
  Gated in;
  Size heads, keys, values;
  Size decays;  // 1, or one for each key.

  Size state_size() const { return keys * values; }

  const float* zero_state() const {
    thread_local std::vector<float> zeros;
    zeros.resize(std::max<Size>(zeros.size(), state_size()));
    return zeros.data();
  }

  // One factor for each key. `at` numbers a token's head, here and below.
  const float* decay(Size at) const {
    thread_local Scratch memory;
    float* factors = memory.floats(keys);
    for (Size i = 0; i < decays; i++) factors[i] = std::exp(in.log_decay[at * decays + i]);
    std::fill(factors + decays, factors + keys, factors[0]);
    return factors;
  }

  // `from` may be `to`. `error` gets v less what the state recalled, and `output` the token's result.
  void step(Size at, const float* from, float* to, float* error, float* output) const {
    step_columns<4>(at, decay(at), 0, from, to, error, output);
  }

  template <int Vectors>
  void step_columns(Size at, const float* factors, Size j, const float* from, float* to, float* error, float* output) const {
    const float *q = in.q + at * keys, *k = in.k + at * keys;
    for (; j + Vectors * kLanes <= values; j += Vectors * kLanes) {
      Vec written[Vectors], total[Vectors] = {};
      UNROLL for (int v = 0; v < Vectors; v++) written[v] = load(in.v + at * values + j + v * kLanes);
      for (Size i = 0; in.beta && i < keys; i++) {
        UNROLL for (int v = 0; v < Vectors; v++) written[v] -= k[i] * factors[i] * load(from + i * values + j + v * kLanes);
      }
      UNROLL for (int v = 0; v < Vectors; v++) {
        store(error + j + v * kLanes, written[v]);
        written[v] *= in.beta ? in.beta[at] : 1.f;
      }
      for (Size i = 0; i < keys; i++) {
        float factor = factors[i], key = k[i], query = q[i];
        UNROLL for (int v = 0; v < Vectors; v++) {
          Size place = i * values + j + v * kLanes;
          Vec state = factor * load(from + place) + key * written[v];
          store(to + place, state);
          total[v] += query * state;
        }
      }
      UNROLL for (int v = 0; v < Vectors; v++) store(output + j + v * kLanes, total[v]);
    }
    if constexpr (Vectors > 1) step_columns<Vectors / 2>(at, factors, j, from, to, error, output);
  }

  // `d_state` comes as the gradient of the state after the token, and leaves as that of the state `before` it.
  void step_back(Size at, const float* before, const float* error, const float* d_output, float* d_state, const Gated& d) const {
    const float *q = in.q + at * keys, *k = in.k + at * keys, *factors = decay(at);
    float beta = in.beta ? in.beta[at] : 1, *dv = d.v + at * values;
    Vec d_beta = {};
    for (Size j = 0; j < values; j += kLanes) store(dv + j, Vec{});
    for (Size i = 0; i < keys; i++) {
      float *row = d_state + i * values, key = k[i], query = q[i];
      for (Size j = 0; j < values; j += kLanes) {
        Vec gradient = load(row + j) + query * load(d_output + j);
        store(row + j, gradient);
        store(dv + j, load(dv + j) + key * gradient);
      }
    }
    Vec overlap = {};
    for (Size j = 0; j < values; j += kLanes) {
      d_beta += load(dv + j) * load(error + j);
      overlap += load(error + j) * load(d_output + j);
      store(dv + j, beta * load(dv + j));
    }
    if (in.beta) d.beta[at] = sum(d_beta);

    // Only the delta rule reads the state in order to write to it.
    float recalls = in.beta ? 1 : 0, written_output = beta * sum(overlap);
    Vec d_decay = {};
    for (Size i = 0; i < keys; i++) {
      float *row = d_state + i * values, factor = factors[i], key = recalls * k[i];
      Vec dq = {}, dk = {};
      for (Size j = 0; j < values; j += kLanes) {
        Vec decayed = factor * load(before + i * values + j), gradient = load(row + j), d_error = load(dv + j);
        dq += decayed * load(d_output + j);
        dk += beta * gradient * load(error + j) - recalls * decayed * d_error;
        gradient -= key * d_error;
        d_decay += gradient * decayed;
        store(row + j, factor * gradient);
      }
      d.q[at * keys + i] = sum(dq) + k[i] * written_output;
      d.k[at * keys + i] = sum(dk);
      if (decays > 1) d.log_decay[at * decays + i] = sum(d_decay), d_decay = Vec{};
    }
    if (decays == 1) d.log_decay[at] = sum(d_decay);
  }
};

// The state is zero before a row's first token, and before each that `restarts`.
struct RecurrentRows : Recurrence {
  const int32_t* restarts;
  Size rows, length;

  const float* before(Size token, const float* state) const {
    return token % length == 0 || restarts[token] ? zero_state() : state;
  }

  void forward(float* output) const {
    pool->run(rows * heads, [&](Size task) {
      thread_local Scratch memory;
      float *state = memory.floats(state_size() + values), *error = state + state_size();
      for (Size first = task / heads * length, token = first; token < first + length; token++) {
        Size at = token * heads + task % heads;
        step(at, before(token, state), state, error, output + at * values);
      }
    });
  }

  // One pass keeps the state before each span of tokens. Each span's states are then computed again, last span first.
  void backward(const float* d_output, const Gated& d) const {
    Size span = std::max<Size>(8, std::sqrt(length) / 2), spans = ceil_div(length, span), size = state_size();
    pool->run(rows * heads, [&](Size task) {
      thread_local Scratch memory;
      float* kept = memory.floats((spans + span + 1) * size + (span + 1) * values);
      float *states = kept + spans * size, *d_state = states + span * size, *errors = d_state + size;
      float* unused = errors + span * values;
      Size first = task / heads * length;
      auto at = [&](Size offset) { return (first + offset) * heads + task % heads; };
      for (Size t = 0; t < (spans - 1) * span; t++) {
        float* next = kept + (t / span + 1) * size;
        step(at(t), before(first + t, t % span ? next : next - size), next, errors, unused);
      }
      for (Size end = length; end > 0; end = (end - 1) / span * span) {
        Size start = (end - 1) / span * span;
        auto state_before = [&](Size t) { return before(first + t, t > start ? states + (t - start - 1) * size : kept + t / span * size); };
        for (Size t = start; t < end; t++) step(at(t), state_before(t), states + (t - start) * size, errors + (t - start) * values, unused);
        for (Size t = end - 1; t >= start; t--) {
          if (t == length - 1 || restarts[first + t + 1]) std::fill(d_state, d_state + size, 0.f);
          step_back(at(t), state_before(t), errors + (t - start) * values, d_output + at(t) * values, d_state, d);
        }
      }
    });
  }
};

// One step of the engine. See `SlotCache` in recurrent/slots.py.
struct RecurrentSlots : Recurrence {
  float* states;  // Of one layer: [slots][heads][keys][values].
  const int32_t *read_slots, *write_slots, *commit_lengths, *query_starts;
  Size sequences, tokens;

  void run(float* output) const {
    std::fill(output + query_starts[sequences] * heads * values, output + tokens * heads * values, 0.f);
    pool->run(sequences * heads, [&](Size task) {
      Size sequence = task / heads, head = task % heads, first = query_starts[sequence], end = query_starts[sequence + 1];
      if (first == end) return;
      thread_local Scratch memory;
      float *drafted = memory.floats(state_size() + values), *error = drafted + state_size();
      auto in_slot = [&](Size slot) { return states + (slot * heads + head) * state_size(); };
      const float* from = read_slots[sequence] < 0 ? zero_state() : in_slot(read_slots[sequence]);
      for (Size token = first; token < end; token++) {
        float* to = token - first < commit_lengths[sequence] ? in_slot(write_slots[sequence]) : drafted;
        step(token * heads + head, from, to, error, output + (token * heads + head) * values);
        from = to;
      }
    });
  }
};
