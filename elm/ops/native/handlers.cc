// The entry points that XLA calls. `library.py` builds this file, and its callers check the shapes.
#include "gradients.h"
#include "paged.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;

namespace {

Size from_end(const Buffer& buffer, size_t place) { return buffer.dimensions()[buffer.dimensions().size() - place]; }

template <class T>
T* data(const Buffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

struct Call {
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  Buffer in(size_t index) const { return arguments.get<Buffer>(index).value(); }
  Buffer out(size_t index) const { return *results.get<Buffer>(index).value(); }
};

// Reads (layer, table, then codes and, below 16 bits, scales for each weight), from argument `next` to the last.
std::vector<Product> stored_weights(const Call& call, size_t next, Size columns, Size bits, Size block) {
  Size layer = *data<int32_t>(call.in(next++));
  const float* table = data<float>(call.in(next++));
  std::vector<Product> products;
  while (next < call.arguments.size()) {
    Buffer codes = call.in(next++);
    Size rows = from_end(codes, 2), row_bytes = from_end(codes, 1) * ffi::ByteWidth(codes.element_type());
    Weights w{data<uint8_t>(codes) + layer * rows * row_bytes, nullptr, table, rows, row_bytes, 1, columns, int(bits)};
    if (bits <= 8) {
      Buffer scales = call.in(next++);
      w.blocks = from_end(scales, 1), w.block = block, w.scales = data<float>(scales) + layer * rows * w.blocks;
    }
    products.push_back({w, nullptr});
  }
  return products;
}

// Calls `visit` with `bits` as a constant.
template <int Bits = 32, class Visit>
void with_bits(Size bits, const Visit& visit) {
  if (bits == Bits) visit(std::integral_constant<int, Bits>{});
  else if constexpr (Bits > 1) with_bits<Bits / 2>(bits, visit);
}

// (x, stored weights) -> y for each weight
ffi::Error Matmul(ffi::RemainingArgs arguments, ffi::RemainingRets results, Size bits, Size block, bool in_bf16) {
  Call call{arguments, results};
  Buffer x = call.in(0);
  Size columns = from_end(x, 1), tokens = x.element_count() / columns;
  std::vector<Product> products = stored_weights(call, 1, columns, bits, block);
  for (size_t index = 0; index < products.size(); index++) products[index].y = data<float>(call.out(index));
  with_bits(bits, [&](auto known) { matmul<known.value>(data<float>(x), tokens, columns, products, in_bf16); });
  return ffi::Error::Success();
}

// (dy for each weight, stored weights) -> dx
ffi::Error InputGradient(ffi::RemainingArgs arguments, ffi::RemainingRets results, Size bits, Size block, bool in_bf16) {
  Call call{arguments, results};
  Buffer dx = call.out(0);
  Size columns = from_end(dx, 1), tokens = dx.element_count() / columns;
  size_t count = (arguments.size() - 2) / (bits > 8 ? 2 : 3);
  std::vector<Product> products = stored_weights(call, count, columns, bits, block);
  for (size_t index = 0; index < count; index++) products[index].y = data<float>(call.in(index));
  with_bits(bits, [&](auto known) {
    (in_bf16 ? input_gradient<Pairs, known.value> : input_gradient<Floats, known.value>)(data<float>(dx), tokens, columns, products);
  });
  return ffi::Error::Success();
}

// (x, dy for each weight) -> dw for each weight
ffi::Error WeightGradient(ffi::RemainingArgs arguments, ffi::RemainingRets results, bool in_bf16) {
  Call call{arguments, results};
  Buffer x = call.in(0);
  Size columns = from_end(x, 1), tokens = x.element_count() / columns;
  std::vector<Product> products;
  for (size_t index = 0; index < results.size(); index++) {
    Size rows = from_end(call.out(index), 2);
    products.push_back({as_weights(data<float>(call.in(1 + index)), rows, rows), data<float>(call.out(index))});
  }
  (in_bf16 ? weight_gradient<Pairs> : weight_gradient<Floats>)(data<float>(x), tokens, columns, products);
  return ffi::Error::Success();
}

Sequences sequences(const Call& call, Scoring scoring) {
  Buffer q = call.in(0), k = call.in(1);
  return {data<float>(q), data<float>(k), data<float>(call.in(2)), data<int32_t>(call.in(3)), data<int32_t>(call.in(4)),
          from_end(q, 4), from_end(q, 3), from_end(k, 3), from_end(q, 2), from_end(k, 2), from_end(q, 1), scoring};
}

// (q, k, v, first, last) -> (mixed, lse)
ffi::Error AttentionForward(ffi::RemainingArgs arguments, ffi::RemainingRets results, float scale, float soft_cap) {
  Call call{arguments, results};
  attention_forward(sequences(call, {scale, soft_cap}), data<float>(call.out(0)), data<float>(call.out(1)));
  return ffi::Error::Success();
}

// (q, k, v, first, last, mixed, lse, d_mixed, d_lse) -> (dq, dk, dv)
ffi::Error AttentionBackward(ffi::RemainingArgs arguments, ffi::RemainingRets results, float scale, float soft_cap) {
  Call call{arguments, results};
  Gradients gradients{data<float>(call.in(5)),  data<float>(call.in(6)),  data<float>(call.in(7)), data<float>(call.in(8)),
                      data<float>(call.out(0)), data<float>(call.out(1)), data<float>(call.out(2))};
  attention_backward(sequences(call, {scale, soft_cap}), gradients, from_end(call.out(1), 5));
  return ffi::Error::Success();
}

const float* floats_or_null(const Buffer& buffer) { return buffer.element_count() ? data<float>(buffer) : nullptr; }

template <class Stored>
void attend_paged(const Call& call, Scoring scoring, Size window, bool causal) {
  Buffer q = call.in(0), table = call.in(3), bias = call.in(7), pages = call.out(2);
  Size layer = *data<int32_t>(call.in(6)), token_rows = from_end(pages, 2);
  Size first_row = layer * from_end(pages, 4) * from_end(pages, 3) * token_rows;
  Paged<Stored> paged;
  paged.tokens = from_end(q, 3), paged.heads = from_end(q, 2), paged.size = from_end(q, 1);
  paged.q = data<float>(q), paged.k = floats_or_null(call.in(1)), paged.v = floats_or_null(call.in(2));
  paged.bias = floats_or_null(bias), paged.distances = from_end(bias, 1);
  paged.pages = data<Stored>(pages) + first_row * paged.size;
  paged.scales = Paged<Stored>::kScaled ? data<float>(call.out(3)) + first_row : nullptr;
  paged.page_size = from_end(pages, 3);
  paged.rows_per_head = token_rows == 1 ? 1 : 2;
  paged.kv_heads = token_rows / paged.rows_per_head;
  paged.page_table = data<int32_t>(table), paged.sequences = from_end(table, 2), paged.table_width = from_end(table, 1);
  paged.kv_lengths = data<int32_t>(call.in(4)), paged.query_starts = data<int32_t>(call.in(5));
  paged.scoring = scoring, paged.window = window, paged.causal = causal;
  paged.mixed = data<float>(call.out(0)), paged.lse = data<float>(call.out(1));
  paged.run();
}

// (q, k, v, page_table, kv_lengths, query_starts, layer, bias, pool[, scales]) -> (mixed, lse, pool[, scales]), in place.
// k, v and bias may be empty.
ffi::Error PagedAttention(ffi::RemainingArgs arguments, ffi::RemainingRets results, float scale, float soft_cap,
                          Size window, bool causal) {
  Call call{arguments, results};
  size_t width = ffi::ByteWidth(call.out(2).element_type());
  auto attend = width == 4 ? attend_paged<float> : width == 2 ? attend_paged<Bf16> : attend_paged<int8_t>;
  attend(call, {scale, soft_cap}, window, causal);
  return ffi::Error::Success();
}

auto buffers() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets(); }
auto stored() { return buffers().Attr<Size>("bits").Attr<Size>("block").Attr<bool>("in_bf16"); }
auto scored() { return buffers().Attr<float>("scale").Attr<float>("soft_cap"); }

}  // namespace

#pragma GCC visibility push(default)
extern "C" void elm_start(int threads) { pool = new Pool(threads); }
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_matmul, Matmul, stored());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_input_gradient, InputGradient, stored());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_weight_gradient, WeightGradient, buffers().Attr<bool>("in_bf16"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_attention_forward, AttentionForward, scored());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_attention_backward, AttentionBackward, scored());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_paged_attention, PagedAttention, scored().Attr<Size>("window").Attr<bool>("causal"));
#pragma GCC visibility pop
