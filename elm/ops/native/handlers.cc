// The entry points that XLA calls. They check every shape and index, so the kernels behind them need not.
#include "call.h"
#include "gradients.h"
#include "lora.h"
#include "paged.h"
#include "recurrent.h"
#include "self_check.h"

namespace {

auto below(Size limit) { return [limit](Size index) { return 0 <= index && index < limit; }; }

Scales scale_type(const Buffer& scales) {
  switch (scales.type()) {
    case ffi::BF16: return kBf16s;
    case ffi::F16: return kFp16s;
    case ffi::U8: return kE8M0s;
    default: scales.check(scales.type() == ffi::F32, "has the wrong type"); return kFp32s;
  }
}

// Reads (layer, codes and, below 16 bits, scales and zeros). The codes are those of one layer, or a stack of them.
// The zeros are empty for a weight that has none.
Weights stored_weights(Call& call, const float* table, Size columns, Size type, Size block) {
  require(type >= kTable1 && type <= kFp32, "codes", "are of no known type");
  Size bits = bits_of(Codes(type)), layer = *call.input("layer").as<int32_t>({1});
  Buffer codes = call.input("weight");
  Size layers = codes.leading(2), rows = codes[-2], row_bytes = codes[-1] * codes.item_bytes();
  require(layer >= 0 && layer < layers, "layer", "is outside the weight's stack");
  codes.check(codes.item_bytes() == ceil_div(bits, 8), "has the wrong type");
  // Only packed rows are padded, to whole blocks.
  codes.check(bits > 8 ? codes[-1] == columns : row_bytes * 8 >= columns * bits, "has the wrong shape");
  Weights w{codes.bytes() + layer * rows * row_bytes, rows, row_bytes, 1, columns, Codes(type), table};
  if (bits > 8) return w;
  Buffer scales = call.input("scales"), zeros = call.input("zeros");
  w.block = block;
  w.blocks = scales[-1];
  scales.check(block > 0 && w.blocks * block >= columns, "do not cover a row");
  scales.check_shape({layers, rows, w.blocks});
  Size first = layer * rows * w.blocks;
  w.scale_type = scale_type(scales);
  w.scales = scales.bytes() + first * scales.item_bytes();
  if (!zeros.count()) return w;
  zeros.check(takes_zeros(w.type), "cannot go with these codes");
  zeros.check_shape({layers, rows, w.blocks});
  w.zero_type = zeros.type() == ffi::F32 ? kFp32s : zeros.type() == ffi::U8 ? kSixteenths : kInt8s;
  zeros.check(w.zero_type == kFp32s || zeros.item_bytes() == 1, "has the wrong type");
  w.zeros = zeros.bytes() + first * zeros.item_bytes();
  return w;
}

void require_strides(Size size, const char* name) {
  require(size > 0 && size % kStride == 0, name, "must have sizes that are multiples of 32");
}

// (x, table, stored weights) -> y for each weight
void Matmul(Call& call, Size type, Size block, bool in_bf16, bool in_int8) {
  Buffer input = call.input("x");
  Size tokens = input.leading(1), columns = input[-1];
  input.check(columns > 0, "has no features");
  const float *x = input.as<float>({tokens, columns}), *table = call.input("table").as<float>({16});
  std::vector<Product> products;
  do {
    Weights w = stored_weights(call, table, columns, type, block);
    products.push_back({w, call.output("y").as<float>({tokens, w.rows})});
  } while (call.inputs_left() || call.outputs_left());
  auto has_words = [&](const Product& p) { return fits_vectors(p.weights, columns) && p.weights.row_bytes % 4 == 0; };
  require(!in_int8 || (type <= kInt8 && std::all_of(products.begin(), products.end(), has_words)), "weight", "cannot take rounded inputs");
  if (!tokens) return;
  Pool::expect(tokens);
  if (in_int8) integer_matmul(x, tokens, columns, products);
  else with_codes(type, [&](auto known) { matmul<known.value>(x, tokens, columns, products, in_bf16); });
}

// (table, then dy and the stored weights of each) -> dx
void InputGradient(Call& call, Size type, Size block, bool in_bf16) {
  Buffer output = call.output("dx");
  Size tokens = output.leading(1), columns = output[-1];
  float* dx = output.as<float>({tokens, columns});
  const float* table = call.input("table").as<float>({16});
  std::vector<Product> products;
  do {
    Buffer dy = call.input("dy");
    Weights w = stored_weights(call, table, columns, type, block);
    for (Size size : {w.rows, w.block, columns}) require_strides(size, "weight");
    products.push_back({w, dy.as<float>({tokens, w.rows})});
  } while (call.inputs_left());
  if (!tokens) return;
  with_codes(type, [&](auto known) {
    (in_bf16 ? input_gradient<Pairs, known.value> : input_gradient<Floats, known.value>)(dx, tokens, columns, products);
  });
}

// (x, dy for each weight) -> dw for each weight
void WeightGradient(Call& call, bool in_bf16) {
  Buffer x = call.input("x");
  Size tokens = x.leading(1), columns = x[-1];
  x.check(tokens > 0, "has no tokens");
  std::vector<Product> products;
  while (call.inputs_left() || call.outputs_left()) {
    Buffer dy = call.input("dy");
    Size rows = dy[-1];
    for (Size size : {rows, columns}) require_strides(size, "dw");
    Weights cotangents = as_weights(dy.as<float>({tokens, rows}), rows, rows);
    products.push_back({cotangents, call.output("dw").as<float>({rows, columns})});
  }
  (in_bf16 ? weight_gradient<Pairs> : weight_gradient<Floats>)(x.as<float>({tokens, columns}), tokens, columns, products);
}

template <class T>
void add_adapters(Call& call, const Buffer& a) {
  Buffer b = call.input("b"), x = call.input("x"), starts = call.input("starts");
  Size layers = a.leading(2), ranks = a[-2], layer = *call.input("layer").as<int32_t>({1});
  require(layer >= 0 && layer < layers, "layer", "is outside the adapters' stack");
  MultiLora<T> m;
  m.tokens = x.leading(1), m.inputs = x[-1], m.outputs = b[-1], m.adapters = starts[-1] - 1;
  starts.check(m.adapters > 0, "must have an adapter's start and end");
  m.a = a.as<T>({layers, ranks, m.inputs}) + layer * ranks * m.inputs;
  m.b = b.as<T>({layers, ranks, m.outputs}) + layer * ranks * m.outputs;
  m.x = x.as<float>({m.tokens, m.inputs});
  m.starts = starts.as<int32_t>({m.adapters + 1});
  m.ids = call.input("ids").as<int32_t>({m.tokens});
  m.y = call.output("y").as<float>({m.tokens, m.outputs});
  starts.check(m.starts[0] >= 0 && m.starts[m.adapters] <= ranks, "are outside the factors");
  starts.check(std::is_sorted(m.starts, m.starts + m.adapters + 1), "must not decrease");
  require(std::all_of(m.ids, m.ids + m.tokens, below(m.adapters)), "an id", "is outside the adapters");
  Pool::expect(m.tokens), m.run();
}

// (a, b, x, starts, layer, ids, y) -> y, in place.
void AddAdapters(Call& call) {
  Buffer a = call.input("a");
  (a.type() == ffi::BF16 ? add_adapters<Bf16> : add_adapters<float>)(call, a);
}

void check_heads(Size heads, Size kv_heads, Size size) {
  require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "q", "must have a whole group of heads for each KV head");
  require(size > 0 && size % kLanes == 0, "q", "must have heads of whole vectors");
}

// Reads (q, k, v, first, last).
Sequences sequences(Call& call, Scoring scoring) {
  Buffer q = call.input("q"), k = call.input("k");
  Sequences s;
  s.batch = q[-4], s.queries = q[-3], s.heads = q[-2], s.size = q[-1];
  s.keys = k[-3], s.kv_heads = k[-2];
  check_heads(s.heads, s.kv_heads, s.size);
  s.scoring = scoring;
  s.q = q.as<float>({s.batch, s.queries, s.heads, s.size});
  s.k = k.as<float>({s.batch, s.keys, s.kv_heads, s.size});
  s.v = call.input("v").as<float>({s.batch, s.keys, s.kv_heads, s.size});
  s.first = call.input("first").as<int32_t>({s.batch, s.queries});
  s.last = call.input("last").as<int32_t>({s.batch, s.queries});
  for (Size token = 0; token < s.batch * s.queries; token++) {
    bool inside = 0 <= s.first[token] && s.first[token] < s.last[token] && s.last[token] <= s.keys;
    require(inside, "a span", "is empty or outside the keys");
  }
  return s;
}

float* per_feature(const Buffer& buffer, const Sequences& s) { return buffer.as<float>({s.batch, s.queries, s.heads, s.size}); }
float* per_head(const Buffer& buffer, const Sequences& s) { return buffer.as<float>({s.batch, s.queries, s.heads}); }

// (q, k, v, first, last) -> (output, lse)
void AttentionForward(Call& call, float scale, float soft_cap) {
  Sequences s = sequences(call, {scale, soft_cap});
  float* output = per_feature(call.output("output"), s);
  attention_forward(s, output, per_head(call.output("lse"), s));
}

// (q, k, v, first, last, output, lse, d_output, d_lse) -> (dq, dk, dv)
void AttentionBackward(Call& call, float scale, float soft_cap) {
  Sequences s = sequences(call, {scale, soft_cap});
  Gradients g;
  g.mixed = per_feature(call.input("output"), s);
  g.lse = per_head(call.input("lse"), s);
  g.d_mixed = per_feature(call.input("d_output"), s);
  g.d_lse = per_head(call.input("d_lse"), s);
  g.dq = per_feature(call.output("dq"), s);
  Buffer dk = call.output("dk");
  Size splits = dk[-5];
  dk.check(splits > 0, "is empty");
  g.dk = dk.as<float>({splits, s.batch, s.keys, s.kv_heads, s.size});
  g.dv = call.output("dv").as<float>({splits, s.batch, s.keys, s.kv_heads, s.size});
  attention_backward(s, g, splits);
}

// Only pages that are read or written count, since a sliding layer has freed those before its window.
template <class Stored>
void check_pages(const Paged<Stored>& p, Size pages) {
  require(p.query_starts[0] == 0 && p.query_starts[p.sequences] <= p.tokens, "query_starts", "are outside the tokens");
  for (Size sequence = 0; sequence < p.sequences; sequence++) {
    Size count = Size(p.query_starts[sequence + 1]) - p.query_starts[sequence], length = p.kv_lengths[sequence];
    require(count >= 0, "query_starts", "must not decrease");
    if (!count) continue;
    Size first_end = p.causal ? length - count + 1 : length;
    Size first_written = p.k ? length - count : length;
    bool fits = first_end > 0 && first_written >= 0 && length <= p.table_width * p.page_size;
    require(fits, "kv_lengths", "do not fit the queries or the page table");
    Size first = std::min(p.first_key(first_end), first_written);
    const int32_t* row = p.page_table + sequence * p.table_width;
    bool in_pool = std::all_of(row + first / p.page_size, row + ceil_div(length, p.page_size), below(pages));
    require(in_pool, "page_table", "names a page outside the pool");
  }
}

template <class Stored>
void attend_paged(Call& call, Buffer pool, Scoring scoring, Size window, bool causal, bool chunked) {
  Paged<Stored> p{};
  p.scoring = scoring, p.window = window, p.causal = causal, p.chunked = chunked;
  Buffer q = call.input("q");
  p.tokens = q[-3], p.heads = q[-2], p.size = q[-1];
  Size layers = pool[-5], pages = pool[-4], token_rows = pool[-2];
  p.page_size = pool[-3];
  p.rows_per_head = token_rows == 1 ? 1 : 2;
  p.kv_heads = token_rows / p.rows_per_head;
  check_heads(p.heads, p.kv_heads, p.size);
  require(window > 0 && p.page_size > 0, "window and page size", "must be positive");

  p.q = q.as<float>({p.tokens, p.heads, p.size});
  p.k = call.input("k").optional({p.tokens, p.kv_heads, p.size});
  p.v = call.input("v").optional({p.tokens, p.kv_heads, p.size});
  require(bool(p.v) == (p.k && p.rows_per_head == 2), "v", "must come with k, unless the pool holds latents");
  Buffer table = call.input("page_table");
  p.sequences = table[-2], p.table_width = table[-1];
  p.page_table = table.as<int32_t>({p.sequences, p.table_width});
  p.kv_lengths = call.input("kv_lengths").as<int32_t>({p.sequences});
  p.query_starts = call.input("query_starts").as<int32_t>({p.sequences + 1});
  Size layer = *call.input("layer").as<int32_t>({1});
  require(layer >= 0 && layer < layers, "layer", "is outside the pool");
  Buffer bias = call.input("bias");
  p.distances = bias[-1];
  p.bias = bias.optional({p.heads, p.distances});
  check_pages(p, pages);

  Size first_row = layer * pages * p.page_size * token_rows;
  p.pages = pool.as<Stored>({layers, pages, p.page_size, p.kv_heads * p.rows_per_head, p.size}) + first_row * p.size;
  if (p.kScaled) p.scales = call.output("scales").template as<float>({layers, pages, p.page_size, token_rows}) + first_row;
  p.mixed = call.output("output").as<float>({p.tokens, p.heads, p.size});
  p.lse = call.output("lse").as<float>({p.tokens, p.heads});
  Pool::expect(p.tokens), p.run();
}

// (q, k, v, page_table, kv_lengths, query_starts, layer, bias, pool[, scales]) -> (pool[, scales], output, lse), in place.
// k, v and bias may be empty.
void PagedAttention(Call& call, float scale, float soft_cap, Size window, bool causal, bool chunked) {
  Buffer pool = call.output("pool");
  auto attend = pool.item_bytes() == 4 ? attend_paged<float> : pool.item_bytes() == 2 ? attend_paged<Bf16> : attend_paged<int8_t>;
  attend(call, pool, {scale, soft_cap}, window, causal, chunked);
}

// Reads (q, k, v, log_decay, beta), which have the shapes of `r`, with `next`. beta may be empty.
template <class Next>
Gated gated(const Recurrence& r, Size tokens, const Next& next) {
  Gated g;
  g.q = next("q").template as<float>({tokens, r.heads, r.keys});
  g.k = next("k").template as<float>({tokens, r.heads, r.keys});
  g.v = next("v").template as<float>({tokens, r.heads, r.values});
  g.log_decay = next("log_decay").template as<float>({tokens, r.heads, r.decays});
  g.beta = next("beta").optional({tokens, r.heads});
  return g;
}

// Returns the number of tokens.
Size read_recurrence(Call& call, Recurrence& r) {
  Call ahead = call;
  Buffer q = ahead.input("q");
  ahead.input("k");
  r.heads = q[-2], r.keys = q[-1];
  r.values = ahead.input("v")[-1];
  r.decays = ahead.input("log_decay")[-1];
  require(r.keys > 0 && r.values % kLanes == 0, "v", "must have heads of whole vectors");
  require(r.decays == 1 || r.decays == r.keys, "log_decay", "must be one for each head or each key");
  r.in = gated(r, q.leading(2), [&](const char* name) { return call.input(name); });
  return q.leading(2);
}

// Reads (q, k, v, log_decay, beta, restarts).
RecurrentRows recurrent_rows(Call& call) {
  RecurrentRows r;
  Size tokens = read_recurrence(call, r);
  Buffer restarts = call.input("restarts");
  r.rows = restarts[-2], r.length = restarts[-1];
  restarts.check(r.rows * r.length == tokens, "has the wrong shape");
  r.restarts = restarts.as<int32_t>({r.rows, r.length});
  return r;
}

// (q, k, v, log_decay, beta, restarts) -> output
void RecurrentForward(Call& call) {
  RecurrentRows r = recurrent_rows(call);
  r.forward(call.output("output").as<float>({r.rows * r.length, r.heads, r.values}));
}

// (q, k, v, log_decay, beta, restarts, d_output) -> the gradients of the first five
void RecurrentBackward(Call& call) {
  RecurrentRows r = recurrent_rows(call);
  Gated d = gated(r, r.rows * r.length, [&](const char* name) { return call.output(name); });
  require(bool(d.beta) == bool(r.in.beta), "beta", "must come with its gradient");
  r.backward(call.input("d_output").as<float>({r.rows * r.length, r.heads, r.values}), d);
}

// (q, k, v, log_decay, beta, read_slots, write_slots, commit_lengths, query_starts, layer, pool) -> (output, pool), in place.
void RecurrentInSlots(Call& call) {
  RecurrentSlots r;
  r.tokens = read_recurrence(call, r);
  Buffer read_slots = call.input("read_slots");
  r.sequences = read_slots[-1];
  r.read_slots = read_slots.as<int32_t>({r.sequences});
  r.write_slots = call.input("write_slots").as<int32_t>({r.sequences});
  r.commit_lengths = call.input("commit_lengths").as<int32_t>({r.sequences});
  r.query_starts = call.input("query_starts").as<int32_t>({r.sequences + 1});
  Size layer = *call.input("layer").as<int32_t>({1});
  float* output = call.output("output").as<float>({r.tokens, r.heads, r.values});
  Buffer pool = call.output("pool");
  Size layers = pool[-5], slots = pool[-4];
  require(layer >= 0 && layer < layers, "layer", "is outside the pool");
  r.states = pool.as<float>({layers, slots, r.heads, r.keys, r.values}) + layer * slots * r.heads * r.state_size();
  require(r.query_starts[0] == 0 && r.query_starts[r.sequences] <= r.tokens, "query_starts", "are outside the tokens");
  for (Size at = 0; at < r.sequences; at++) {
    require(r.query_starts[at] <= r.query_starts[at + 1], "query_starts", "must not decrease");
    if (r.query_starts[at] == r.query_starts[at + 1]) continue;
    require(r.read_slots[at] < slots && r.write_slots[at] >= 0 && r.write_slots[at] < slots, "a slot", "is outside the pool");
    require(r.commit_lengths[at] > 0, "commit_lengths", "must be positive");
  }
  Pool::expect(r.tokens), r.run(output);
}

auto buffers() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets(); }
auto stored() { return buffers().Attr<Size>("codes").Attr<Size>("block").Attr<bool>("in_bf16"); }
auto scored() { return buffers().Attr<float>("scale").Attr<float>("soft_cap"); }

}  // namespace

#pragma GCC visibility push(default)
extern "C" void elm_start(int threads) { pool = new Pool(threads); }
extern "C" int elm_products_are_right(int rounded) { return Pool::expect(0), products_are_right(rounded); }
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_matmul, (handle<Matmul, Size, Size, bool, bool>), stored().Attr<bool>("in_int8"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_input_gradient, (handle<InputGradient, Size, Size, bool>), stored());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_weight_gradient, (handle<WeightGradient, bool>), buffers().Attr<bool>("in_bf16"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_multi_lora, handle<AddAdapters>, buffers());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_attention_forward, (handle<AttentionForward, float, float>), scored());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_attention_backward, (handle<AttentionBackward, float, float>), scored());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_paged_attention, (handle<PagedAttention, float, float, Size, bool, bool>),
                              scored().Attr<Size>("window").Attr<bool>("causal").Attr<bool>("chunked"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_recurrent_forward, handle<RecurrentForward>, buffers());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_recurrent_backward, handle<RecurrentBackward>, buffers());
XLA_FFI_DEFINE_HANDLER_SYMBOL(elm_recurrent_slots, handle<RecurrentInSlots>, buffers());
#pragma GCC visibility pop
