// cp.async and TMA. A load poisons its destination when it starts, and lands late; a store reads early and writes late.
#include "table.h"

namespace ptx {
namespace {

constexpr auto kPoisonPiece = bit_cast<PieceData>(std::array<u32, 4>{kPoison, kPoison, kPoison, kPoison});

PieceData contents_of(const Piece& piece) {
  if (piece.live_bytes == kPieceBytes) return load_unaligned<PieceData>(piece.global);
  PieceData data{};
  std::copy_n(piece.global, piece.live_bytes, data.begin());
  return data;
}

Action decode_copy(Instruction& in, Modifiers& modifiers) {
  modifiers.require({"ca", "cg"}), modifiers.require({"shared", "shared::cta"}), modifiers.require({"global"});
  modifiers.ignore({"L2::128B", "L2::256B"});
  if (in.operands.size() != 3 && in.operands.size() != 4) return {};
  return [](Warp& warp, const Instruction& in) {
    warp.for_each_lane([&](int lane) {
      const u32 bytes = warp[in.operands[2]][lane], live = warp[in.operands.back()][lane];
      const u32 to = warp.address(in.operands[0], lane);
      const u64 from = warp.address(in.operands[1], lane);
      if ((bytes != 4 && bytes != 8 && bytes != 16) || live > bytes)
        fail("invalid copy: ", live, " of ", bytes, " bytes");
      if (live && from % bytes) fail("misaligned: ", bytes, " bytes at ", Hex{from}, " in lane ", lane);
      std::memcpy(warp.block->at(to, bytes, bytes), &kPoisonPiece, bytes);
      warp.copies[lane].add({live ? warp.grid().global(from, live, false) : nullptr, to, u8(bytes), u8(live)});
    });
  };
}

void wait_for_copies(Warp& warp, u32 pending) {
  warp.for_each_lane([&](int lane) {
    warp.copies[lane].wait(
        pending, [&](const Piece& piece) { warp.block->store(piece.shared, contents_of(piece).data(), piece.bytes); });
  });
}

void commit_copies(Warp& warp, const Instruction&) {
  warp.for_each_lane([&](int lane) { warp.copies[lane].commit(); });
}

// The lane's copies so far land as one bulk load does, and the barrier's phase waits for them.
void await_copies_at_barrier(Warp& warp, const Instruction& in) {
  warp.for_each_lane([&](int lane) {
    BulkLoad load{{}, u32(warp.address(in.operands[0], lane))};
    warp.copies[lane].commit();
    warp.copies[lane].wait(0, [&](const Piece& piece) {
      if (piece.bytes != kPieceBytes) fail("unknown instruction: an mbarrier can await only copies of 16 bytes");
      load.pieces.push_back(piece);
    });
    warp.block->complete_bytes(load.barrier, -i64(load.pieces.size() * kPieceBytes));
    if (!load.pieces.empty()) warp.block->loads.push_back(std::move(load));
  });
}

enum class Kind { kLoad, kStore, kAdd };

// `operands` are the map and its coordinates.
std::vector<Piece> pieces_of_box(Warp& warp, int lane, const Operand* operands, u32 rank, u32 shared, Kind kind) {
  const bool writes = kind != Kind::kLoad;
  const auto map = load_unaligned<TensorMap>([&] {
    const u64 address = warp.address(operands[0], lane);
    warp.locate(Space::kGeneric, address + 64, 64, lane, false);
    return warp.locate(Space::kGeneric, address, 64, lane, false);
  }());
  if (map.magic != TensorMap::kMagic || map.rank != rank)
    fail("invalid copy: no tensor map of rank ", rank, " is there");
  if (kind == Kind::kAdd && !map.is_f32) fail("unknown instruction: only tensors of fp32 can be added to");
  const auto start = [&](u32 axis) { return i64{i32(warp[operands[1 + axis]][lane])}; };
  const i64 first_byte = start(0) * map.element_bytes, row_end = map.sizes[0] * map.element_bytes;
  if (first_byte % kPieceBytes) fail("misaligned: the box starts at byte ", first_byte, " of a row");
  u32 rows = 1;
  for (u32 axis = 1; axis < rank; ++axis) rows *= map.box[axis];
  for (u32 axis = 0; axis < rank; ++axis) {
    if (writes && start(axis) < 0) fail("invalid copy: a store at a negative coordinate");
  }
  const u32 row_bytes = map.box[0] * map.element_bytes;
  warp.block->at(shared, rows * row_bytes, 128);
  std::vector<Piece> pieces;
  pieces.reserve(rows * row_bytes / kPieceBytes);
  for (u32 row = 0; row < rows; ++row) {
    u64 address = map.base;
    bool inside = true;
    for (u32 axis = 1, rest = row; axis < rank; rest /= map.box[axis++]) {
      const u64 coordinate = start(axis) + rest % map.box[axis];
      inside &= coordinate < map.sizes[axis];
      address += coordinate * map.strides[axis];
    }
    for (i64 byte = first_byte; byte < first_byte + row_bytes; byte += kPieceBytes, shared += kPieceBytes) {
      const u8 live = inside && byte >= 0 ? std::clamp<i64>(row_end - byte, 0, kPieceBytes) : 0;
      pieces.push_back({live ? warp.grid().global(address + byte, live, writes) : nullptr,
                        swizzled(shared, map.swizzle_span), kPieceBytes, live});
    }
  }
  return pieces;
}

std::vector<Piece> pieces_of_run(Warp& warp, u64 global, u32 bytes, u32 shared, Kind kind) {
  if ((global | bytes) % kPieceBytes) fail("misaligned: a bulk copy of ", bytes, " bytes at ", Hex{global});
  warp.block->at(shared, bytes, kPieceBytes);
  u8* begin = warp.grid().global(global, bytes, kind != Kind::kLoad);
  std::vector<Piece> pieces;
  for (u32 at = 0; at < bytes; at += kPieceBytes) pieces.push_back({begin + at, shared + at, kPieceBytes, kPieceBytes});
  return pieces;
}

// Loads: [shared], [global or map, coordinates], bytes unless there is a map, [mbarrier]. Stores swap the first two.
template <bool kReduces>
Action decode_bulk(Instruction& in, Modifiers& modifiers) {
  const u32 rank = modifiers.take("tensor") ? 1 + modifiers.require({"1d", "2d", "3d", "4d", "5d"}) : 0;
  modifiers.require({"global"}), modifiers.ignore({"tile"});
  if (modifiers.take("prefetch") && modifiers.take("L2")) return [](Warp&, const Instruction&) {};
  modifiers.require({"shared::cta", "shared::cluster"});
  const bool loads = modifiers.require({"bulk_group", "mbarrier::complete_tx::bytes"});
  if (kReduces) modifiers.require({"add"});
  if (kReduces && !rank) modifiers.require({"f32"});
  if (in.operands.size() != 2 + std::max(rank, 1u) + loads + modifiers.take("L2::cache_hint")) return {};
  const Kind kind = loads ? Kind::kLoad : kReduces ? Kind::kAdd : Kind::kStore;
  return [=](Warp& warp, const Instruction& in) {
    Block& block = *warp.block;
    warp.for_each_lane([&](int lane) {
      const Operand* global = &in.operands[loads];
      const u32 shared = warp.address(in.operands[loads ? 0 : 1 + rank], lane);
      auto pieces = rank ? pieces_of_box(warp, lane, global, rank, shared, kind)
                         : pieces_of_run(warp, warp.address(*global, lane), warp[in.operands[2]][lane], shared, kind);
      if (loads) {
        for (const Piece& piece : pieces)
          std::memcpy(block.at(piece.shared, kPieceBytes, 1), &kPoisonPiece, kPieceBytes);
        block.loads.push_back({std::move(pieces), u32(warp.address(in.operands[2 + std::max(rank, 1u)], lane))});
      } else {
        Snapshot source;
        for (const Piece& piece : pieces) block.take(source, piece.shared);
        warp.stores[lane].add({std::move(pieces), std::move(source), kReduces});
      }
    });
  };
}

void finish_reading(const Block& block, BulkStore& store) {
  if (!std::exchange(store.has_read, true) && !block.unchanged(store.source)) {
    fail("missing wait: the source of a bulk store changed under it, or had no proxy fence");
  }
}

void finish_writing(BulkStore& store) {
  for (size_t index = 0; index < store.pieces.size(); ++index) {
    const Piece& piece = store.pieces[index];
    auto values = bit_cast<std::array<f32, 4>>(store.source.data[index]);
    if (store.adds_floats) {
      const auto old = bit_cast<std::array<f32, 4>>(contents_of(piece));
      for (int at = 0; at < 4; ++at) values[at] += old[at];
    }
    std::copy_n(reinterpret_cast<const u8*>(&values), piece.live_bytes, piece.global);
  }
}

template <bool kOnlyReads>
void wait_for_stores(Warp& warp, const Instruction& in) {
  const u32 pending = warp.uniform(in.operands[0]);
  warp.for_each_lane([&](int lane) {
    warp.stores[lane].visit(pending, [&](BulkStore& store) { finish_reading(*warp.block, store); });
    if (!kOnlyReads) warp.stores[lane].wait(pending, finish_writing);
  });
}

}  // namespace

void Block::take(Snapshot& snapshot, u32 address) {
  const u8* piece = at(address, kPieceBytes, kPieceBytes);
  snapshot.addresses.push_back(address);
  snapshot.data.push_back(stored_at[address / kPieceBytes] == proxy_fences ? kPoisonPiece
                                                                           : load_unaligned<PieceData>(piece));
}

bool Block::unchanged(const Snapshot& snapshot) const {
  for (size_t index = 0; index < snapshot.addresses.size(); ++index) {
    if (std::memcmp(&shared[snapshot.addresses[index]], &snapshot.data[index], kPieceBytes)) return false;
  }
  return true;
}

void Block::land_load(size_t index) {
  const BulkLoad load = std::move(loads[index]);
  loads.erase(loads.begin() + index);
  for (const Piece& piece : load.pieces) {
    std::memcpy(&shared[piece.shared], contents_of(piece).data(), kPieceBytes);
    stored_at[piece.shared / kPieceBytes] = 0;
  }
  complete_bytes(load.barrier, load.pieces.size() * kPieceBytes);
}

void Warp::finish_stores() {
  for (Groups<BulkStore>& groups : stores) {
    groups.commit();
    groups.wait(0, [](BulkStore& store) {
      if (!store.has_read) fail("missing wait: a warp ended while its bulk store was reading shared memory");
      finish_writing(store);
    });
  }
}

void add_copies(Table& table) {
  using In = const Instruction&;
  table.families["cp.async"] = decode_copy;
  table.exact["cp.async.commit_group"] = {commit_copies, 0};
  table.exact["cp.async.mbarrier.arrive.shared::cta.b64"] = {await_copies_at_barrier, 1};
  table.exact["cp.async.wait_group"] = {[](Warp& warp, In in) { wait_for_copies(warp, warp.uniform(in.operands[0])); },
                                        1};
  table.exact["cp.async.wait_all"] = {[](Warp& warp, In in) { commit_copies(warp, in), wait_for_copies(warp, 0); }, 0};
  table.families["cp.async.bulk"] = decode_bulk<false>;
  table.families["cp.reduce.async.bulk"] = decode_bulk<true>;
  table.exact["cp.async.bulk.commit_group"] = {
      [](Warp& warp, In) { warp.for_each_lane([&](int lane) { warp.stores[lane].commit(); }); }, 0};
  table.exact["cp.async.bulk.wait_group"] = {wait_for_stores<false>, 1};
  table.exact["cp.async.bulk.wait_group.read"] = {wait_for_stores<true>, 1};
}

}  // namespace ptx
