// The entry points that XLA calls. `library.py` builds this file, and its callers check the shapes.
#include "matmul.h"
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

// (x, layer, table, then codes and, below 16 bits, scales for each weight) -> one y for each weight
ffi::Error Matmul(ffi::RemainingArgs arguments, ffi::RemainingRets results, Size bits, Size block, bool in_bf16) {
  Call call{arguments, results};
  Buffer x = call.in(0);
  Size tokens = from_end(x, 2), depth = from_end(x, 1), layer = *data<int32_t>(call.in(1));
  std::vector<Product> products;
  for (size_t index = 0, next = 3; index < results.size(); index++) {
    Buffer codes = call.in(next++);
    Size rows = from_end(codes, 2), row_bytes = from_end(codes, 1) * ffi::ByteWidth(codes.element_type());
    Weights w{data<uint8_t>(codes) + layer * rows * row_bytes, nullptr, data<float>(call.in(2)), rows, row_bytes, 1, depth, int(bits)};
    if (bits <= 8) {
      Buffer scales = call.in(next++);
      w.blocks = from_end(scales, 1), w.block = block, w.scales = data<float>(scales) + layer * rows * w.blocks;
    }
    products.push_back({w, data<float>(call.out(index))});
  }
  auto kernel = bits == 32 ? matmul<32> : bits == 16 ? matmul<16> : bits == 8 ? matmul<8>
                : bits == 4 ? matmul<4> : bits == 2  ? matmul<2>  : matmul<1>;
  kernel(data<float>(x), tokens, depth, products, in_bf16);
  return ffi::Error::Success();
}

Sequences sequences(const Call& call, Scoring scoring) {
  Buffer q = call.in(0), k = call.in(1);
  return {data<float>(q), data<float>(k), data<float>(call.in(2)), data<int32_t>(call.in(3)), data<int32_t>(call.in(4)),
          from_end(q, 4), from_end(q, 3), from_end(k, 3), from_end(q, 2), from_end(k, 2), from_end(q, 1), scoring};
}

// (q, k, v, first, last) -> (mixed, log_totals)
ffi::Error AttentionForward(ffi::RemainingArgs arguments, ffi::RemainingRets results, float scale, float soft_cap) {
  Call call{arguments, results};
  attention_forward(sequences(call, {scale, soft_cap}), data<float>(call.out(0)), data<float>(call.out(1)));
  return ffi::Error::Success();
}

// (q, k, v, first, last, mixed, log_totals, d_mixed) -> (dq, dk, dv)
ffi::Error AttentionBackward(ffi::RemainingArgs arguments, ffi::RemainingRets results, float scale, float soft_cap) {
  Call call{arguments, results};
  Gradients gradients{data<float>(call.in(5)),  data<float>(call.in(6)),  data<float>(call.in(7)),
                      data<float>(call.out(0)), data<float>(call.out(1)), data<float>(call.out(2))};
  attention_backward(sequences(call, {scale, soft_cap}), gradients, from_end(call.out(1), 5));
  return ffi::Error::Success();
}

template <class Stored>
void attend_paged(const Call& call, Scoring scoring) {
  Buffer q = call.in(0), table = call.in(3), pages = call.out(1);
  Size layer = *data<int32_t>(call.in(6)), size = from_end(q, 1);
  Size rows = layer * from_end(pages, 4) * from_end(pages, 3) * from_end(pages, 2);
  float* scales = Paged<Stored>::kScaled ? data<float>(call.out(2)) + rows : nullptr;
  Paged<Stored>{data<float>(q), data<float>(call.in(1)), data<float>(call.in(2)), data<Stored>(pages) + rows * size, scales,
                data<int32_t>(table), data<int32_t>(call.in(4)), data<int32_t>(call.in(5)),
                from_end(q, 3), from_end(q, 2), from_end(pages, 2) / 2, size, from_end(table, 2), from_end(table, 1),
                from_end(pages, 3), *data<int32_t>(call.in(7)), scoring, data<float>(call.out(0))}
      .run();
}

// (q, k, v, page_table, kv_lengths, query_starts, layer, window, pool[, scales]) -> (mixed, pool[, scales]), in place
ffi::Error PagedAttention(ffi::RemainingArgs arguments, ffi::RemainingRets results, float scale, float soft_cap) {
  Call call{arguments, results};
  size_t width = ffi::ByteWidth(call.out(1).element_type());
  (width == 4 ? attend_paged<float> : width == 2 ? attend_paged<Bf16> : attend_paged<int8_t>)(call, {scale, soft_cap});
  return ffi::Error::Success();
}

auto buffers() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets(); }
auto scored() { return buffers().Attr<float>("scale").Attr<float>("soft_cap"); }

}  // namespace

#pragma GCC visibility push(default)
extern "C" void elm_start(int threads) { pool = new Pool(threads); }
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_matmul, Matmul, buffers().Attr<Size>("bits").Attr<Size>("block").Attr<bool>("in_bf16"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_attention_forward, AttentionForward, scored());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_attention_backward, AttentionBackward, scored());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_paged_attention, PagedAttention, scored());
#pragma GCC visibility pop
