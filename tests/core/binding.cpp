// csrc/core as a Python module.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>
#include <vector>

#include "core/dropout.h"
#include "core/mask/tile_walk.h"
#include "core/schedule/split.h"
#include "core/schedule/work_order.h"
#include "core/softmax.h"
#include "core/variant/variant.h"

namespace py = pybind11;
using namespace fa;

namespace {

using Indices = std::optional<std::vector<int32_t>>;

// A Problem together with the arrays that it points to.
struct Batch {
  int batch = 1, rows_q = 0, rows_k = 0, entries_k = 1, appended_k = 0, page_size = 0, heads = 1, decode_len_q = 0;
  Indices cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, leftpad_k, cache_batch_idx, block_table;

  Problem problem() const {
    const auto data = [](const Indices& indices) { return indices ? indices->data() : nullptr; };
    Problem problem{};
    problem.heads = problem.heads_k = heads;
    problem.decode_len_q = decode_len_q;
    Geometry& geometry = problem.geometry;
    geometry.batch = batch;
    geometry.rows_q = rows_q;
    geometry.rows_k = rows_k;
    geometry.entries_k = entries_k;
    geometry.cu_seqlens_q = data(cu_seqlens_q);
    geometry.cu_seqlens_k = data(cu_seqlens_k);
    geometry.seqused_q = data(seqused_q);
    geometry.seqused_k = data(seqused_k);
    geometry.appended_k = appended_k;
    geometry.leftpad_k = data(leftpad_k);
    geometry.cache_batch_idx = data(cache_batch_idx);
    geometry.block_table = data(block_table);
    geometry.block_table_stride = page_size ? rows_k / page_size : 0;
    geometry.page_size = page_size;
    return problem;
  }

  std::vector<WorkItem> work_items(int block, int heads_together, bool tiles_keys, int blocks) const {
    const Problem call = problem();
    WorkOrder order{tiles_keys ? key_slots(call.geometry, block) : query_slots(call.geometry, block), heads,
                    heads_together, tiles_keys};
    order.end_evenly(blocks);
    std::vector<WorkItem> items;
    for (int64_t index = 0; index < order.count(); ++index) items.push_back(order.locate(call, index));
    return items;
  }

  // For each worker of a one-head call: its segments, and the fixup that the merge finds for it.
  auto ranges(int group, int left, int right, int block_q, int block_k, int workers, int least_steps, bool cut) const {
    Problem call = problem();
    call.heads = group;
    call.window = {left, right};
    float slots = 0;
    const Split split{Divisor::of(workers),
                      Divisor::of(1),
                      Divisor::of(group),
                      {block_q, block_k},
                      least_steps,
                      decode_len_q == 0,
                      block_q,
                      nullptr,
                      cut ? &slots : nullptr};
    StreamKSpace<1> space;
    space.measure(call, split, split.shape, 0, [] {});
    std::vector<std::pair<std::vector<Segment>, std::optional<Fixup>>> all(workers);
    for (int worker = 0; worker < workers; ++worker) {
      StreamKRange range(call, split, split.shape, worker, space);
      if (Fixup fixup; cut && range.find_fixup(call, split, fixup)) all[worker].second = fixup;
      for (Segment segment; range.next(call, split, segment);) all[worker].first.push_back(segment);
    }
    return all;
  }
};

void bind_geometry(py::module_& module) {
#define FIELD(type, name) def_readwrite(#name, &type::name)
  py::class_<Sequence>(module, "Sequence")
      .FIELD(Sequence, index)
      .FIELD(Sequence, batch_q)
      .FIELD(Sequence, begin_q)
      .FIELD(Sequence, len_q)
      .FIELD(Sequence, batch_k)
      .FIELD(Sequence, begin_k)
      .FIELD(Sequence, len_k)
      .FIELD(Sequence, owned_k);
  py::class_<WorkItem>(module, "WorkItem")
      .FIELD(WorkItem, sequence)
      .FIELD(WorkItem, head)
      .FIELD(WorkItem, tile)
      .FIELD(WorkItem, live);
  py::class_<Segment>(module, "Segment")
      .FIELD(Segment, sequence)
      .FIELD(Segment, first_row)
      .FIELD(Segment, rows)
      .FIELD(Segment, slot)
      .def("tiles", [](const Segment& segment) { return std::pair(segment.tiles.begin, segment.tiles.end); });
  py::class_<Fixup>(module, "Fixup").FIELD(Fixup, segment).FIELD(Fixup, first_worker).FIELD(Fixup, parts);
  py::class_<Batch>(module, "Batch")
      .def(py::init())
      .FIELD(Batch, batch)
      .FIELD(Batch, rows_q)
      .FIELD(Batch, rows_k)
      .FIELD(Batch, entries_k)
      .FIELD(Batch, appended_k)
      .FIELD(Batch, page_size)
      .FIELD(Batch, heads)
      .FIELD(Batch, decode_len_q)
      .FIELD(Batch, cu_seqlens_q)
      .FIELD(Batch, cu_seqlens_k)
      .FIELD(Batch, seqused_q)
      .FIELD(Batch, seqused_k)
      .FIELD(Batch, leftpad_k)
      .FIELD(Batch, cache_batch_idx)
      .FIELD(Batch, block_table)
      .def("ranges", &Batch::ranges)
      .def("work_items", &Batch::work_items)
      .def("sequence", [](const Batch& batch, int number) { return locate_sequence(batch.problem().geometry, number); })
      .def("key", [](const Batch& batch, const Sequence& sequence, int key) {
        const KeyPlace place = locate_key(batch.problem().geometry, sequence, key);
        return std::pair(place.batch, place.row);
      });
#undef FIELD
}

// Each step's first row, and whether it needs masking, for tiles of four rows.
template <Streams kStreams, Order kOrder>
std::vector<std::pair<int, bool>> walk(const Mask& mask, int first, int count) {
  const TileWalk<kStreams, 4, kOrder> tiles(mask, first, count);
  const TileMasking<kStreams, 4> masking(mask, first, count);
  std::vector<std::pair<int, bool>> steps;
  for (int step = 0, row = tiles.first_row(0); step < tiles.steps(); row = tiles.row_after(step++, row)) {
    steps.push_back({row, masking.needed(row)});
  }
  return steps;
}

void bind_mask(py::module_& module) {
  module.attr("MAX_LENGTH") = kMaxLength;
  py::class_<Interval>(module, "Interval")
      .def_readonly("begin", &Interval::begin)
      .def_readonly("end", &Interval::end)
      .def("covers", &Interval::covers)
      .def("tiles", &Interval::tiles);
  py::class_<Mask>(module, "Mask")
      .def(py::init([](int len_q, int len_k, int left, int right, int chunk) {
        Sequence sequence{};
        sequence.len_q = len_q;
        sequence.len_k = len_k;
        return Mask({left, right, Chunks::of(chunk)}, sequence);
      }))
      .def("keys_of", &Mask::keys_of)
      .def("queries_of", &Mask::queries_of)
      .def("keys_of_any", &Mask::keys_of_any)
      .def("keys_of_all", &Mask::keys_of_all)
      .def("queries_of_any", &Mask::queries_of_any)
      .def("queries_of_all", &Mask::queries_of_all)
      .def("keys_ascending", walk<Streams::kKeys, Order::kAscending>)
      .def("keys_descending", walk<Streams::kKeys, Order::kDescending>)
      .def("queries_ascending", walk<Streams::kQueries, Order::kAscending>);
}

std::vector<bool> keep_mask(std::array<int64_t, 2> rng_state, uint32_t drop_below, int sequence, int head, int len_q,
                            int len_k) {
  const DropoutStream stream({rng_state.data(), drop_below, 1.f, Divisor::of(INT32_MAX)}, sequence, head);
  std::vector<bool> kept;
  for (int query = 0; query < len_q; ++query) {
    for (int key = 0; key < len_k; ++key) kept.push_back(stream.keeps_score(query, key));
  }
  return kept;
}

// The score in log2 units, and the factor that the variant puts on dS.
template <Features kFeatures>
std::pair<float, float> staged_score(float scale, float descale, float softcap, std::optional<float> slope, float s,
                                     int distance) {
  Problem problem{};
  problem.heads = problem.heads_k = 1;
  problem.scale = scale;
  problem.softcap = softcap;
  if (descale != 1.f) problem.q_descale.data = &descale;
  if (slope) problem.alibi_slopes.data = &*slope;
  const Variant<kFeatures> variant(problem, 0, 0);
  float ds = 1.f;
  variant.apply_with_gradient([&](auto visit) { visit(s, ds, At<>::of(0, 0, 5, 7, 3).moved(2, distance + 3)); });
  return {s * variant.exponent_scale(), ds};
}

std::pair<float, float> end_of_row(float sink, float offset, float sum) {
  Problem problem{};
  problem.sink.data = &sink;
  problem.dropout.keep_scale = 1.f;
  const RowResult result = RowFinisher(problem, 0, 0)(offset, sum);
  return {result.out_scale, result.lse};
}

// Converts `count` elements between two contiguous tensors, given by their addresses.
template <class From, class To, To (*kConvert)(From)>
void convert(uintptr_t source, uintptr_t target, size_t count) {
  for (size_t i = 0; i < count; ++i) reinterpret_cast<To*>(target)[i] = kConvert(reinterpret_cast<From*>(source)[i]);
}

}  // namespace

PYBIND11_MODULE(core, module) {
  bind_geometry(module);
  bind_mask(module);
  module.def("quotient", [](int number, int divisor) { return Divisor::of(divisor).quotient(number); });
  module.def("keep_mask", keep_mask);
  module.def("score", staged_score<kVariantFeatures>);
  module.def("plain_score", staged_score<0>);
  module.def("finish_row", end_of_row);
  module.def("weight", [](float score, float lse) { return probability(score - backward_offset(lse)); });
  module.def("widen_fp16", convert<uint16_t, float, widen<DType::kFp16>>);
  module.def("widen_bf16", convert<uint16_t, float, widen<DType::kBf16>>);
  module.def("narrow_fp16", convert<float, uint16_t, narrow<DType::kFp16>>);
  module.def("narrow_bf16", convert<float, uint16_t, narrow<DType::kBf16>>);
}
