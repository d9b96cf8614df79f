// The wave-level operations that every AMD kernel uses: lanes, LDS, barriers, and ways to steer the compiler.
#pragma once

#include "amd/common/composable_kernel.hpp"
#include "core/util/dtype.h"

#define FA_DEVICE __attribute__((device)) inline __attribute__((always_inline))
#define FA_LAMBDA __attribute__((always_inline))

namespace fa::amd {

#if defined(__gfx90a__)
constexpr bool kMfmaFlushesSubnormals = true;
#else
constexpr bool kMfmaFlushesSubnormals = false;
#endif
#if defined(__HIP_DEVICE_COMPILE__)
constexpr bool kDevicePass = true;
#else
constexpr bool kDevicePass = false;
#endif

template <class T, int kCount>
using Vector = ck_tile::ext_vector_t<T, kCount>;
template <int kCount>
using Words = Vector<uint32_t, kCount>;

template <class T>
using Lds = __attribute__((address_space(3))) T;
using LdsBytes = Lds<char>*;

// Without __restrict__, the compiler would make each read wait for every load to LDS that is in flight.
template <class T>
FA_DEVICE T lds_read(const Lds<char>* __restrict__ address) {
  return *reinterpret_cast<const Lds<T>*>(address);
}
template <class T>
FA_DEVICE void lds_write(LdsBytes address, T value) {
  *reinterpret_cast<Lds<T>*>(address) = value;
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls body(i) with each i in [0, kCount) as a compile-time constant.
template <int kCount, class Body>
FA_DEVICE void unrolled(Body&& body) {
  [&]<int... kIndices>(std::integer_sequence<int, kIndices...>)
      FA_LAMBDA { (body(Constant<kIndices>{}), ...); }(std::make_integer_sequence<int, kCount>{});
}

// Moves a value that all lanes share into a scalar register.
FA_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }
FA_DEVICE float uniform(float value) { return bit_cast<float>(uniform(bit_cast<int>(value))); }

// The same for a record of words, which a loop would otherwise carry in vector registers if any came from memory.
template <class Record>
FA_DEVICE Record uniform_record(const Record& record) {
  struct Fields {
    int words[sizeof(Record) / sizeof(int)];
  } fields = __builtin_bit_cast(Fields, record);
  unrolled<sizeof(Record) / sizeof(int)>([&](int word) FA_LAMBDA { fields.words[word] = uniform(fields.words[word]); });
  return __builtin_bit_cast(Record, fields);
}

// The same for what descriptors will be made from. The compiler drops a uniform() that it knows to be one, and may then
// keep the value on the vector unit, and put a loop round each load.
FA_DEVICE int scalar(int value) {
  value = uniform(value);
  asm("" : "+s"(value));
  return value;
}
template <class T>
FA_DEVICE const T* scalar_address(const T* address) {
  const auto words = __builtin_bit_cast(Vector<int, 2>, address);
  return __builtin_bit_cast(const T*, (Vector<int, 2>{scalar(words.x), scalar(words.y)}));
}

FA_DEVICE uint32_t thread_index() { return __builtin_amdgcn_workitem_id_x(); }
// `lane` is the same in all lanes.
FA_DEVICE uint32_t in_lane(uint32_t value, int lane) { return __builtin_amdgcn_readlane(value, lane); }
FA_DEVICE uint32_t from_lane(uint32_t value, uint32_t lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, value); }

#if defined(__GFX11__) || defined(__GFX12__)
constexpr int kWaveSize = 32;
FA_DEVICE uint32_t ballot(bool condition) { return __builtin_amdgcn_ballot_w32(condition); }
FA_DEVICE uint32_t from_other_half(uint32_t value) {
  return __builtin_amdgcn_permlanex16(value, value, 0x76543210u, 0xfedcba98u, true, false);
}
#else
constexpr int kWaveSize = 64;  // in the host pass too, so RDNA's launchers must not use it
FA_DEVICE uint64_t ballot(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
FA_DEVICE uint32_t from_other_half(uint32_t value) { return from_lane(value, thread_index() % kWaveSize ^ 32); }
#endif

FA_DEVICE uint32_t lane_index() { return thread_index() % kWaveSize; }
FA_DEVICE int wave_index() { return uniform(static_cast<int>(thread_index() / kWaveSize)); }
FA_DEVICE bool any_lane(bool condition) { return ballot(condition) != 0; }
FA_DEVICE int count_lanes(bool condition) { return __builtin_popcountll(ballot(condition)); }
FA_DEVICE float from_other_half(float value) { return bit_cast<float>(from_other_half(bit_cast<uint32_t>(value))); }

// The compiler's scheduler moves nothing across this point.
FA_DEVICE void pin_order() { __builtin_amdgcn_sched_barrier(0); }

// Has a value computed by this point, where the compiler would put it off until its use. It emits no instruction.
template <class T>
FA_DEVICE void pin_value(T value) {
  asm volatile("" : : "v"(value));
}

// Makes a value look new, with no instruction. What a loop derives from it is then not hoisted into more registers.
template <class T>
FA_DEVICE void refresh(T& value) {
  asm volatile("" : "+v"(value));
}
template <class T>
FA_DEVICE void refresh_uniform(T& value) {
  asm volatile("" : "+s"(value));
}

// The kernel's first parameter, read in place. Naming the parameter would load all of it on entry, and the fields that
// only the epilogue needs would then spill.
template <class T>
FA_DEVICE const T& first_parameter() {
  return *(const T*)__builtin_amdgcn_kernarg_segment_ptr();
}

// The same, made to look new. What an outer loop reads of it is then not held in scalar registers through an inner one.
// Where clang 22 has to reload such a value, it may also leave an unused spill slot in scratch memory.
template <class T>
FA_DEVICE const T& reread_first_parameter() {
  auto address = __builtin_amdgcn_kernarg_segment_ptr();
  refresh_uniform(address);
  return *(const T*)address;
}

// Waits until at most kPending of this wave's global loads are in flight. Only loads straight to LDS need it.
template <int kPending = 0>
FA_DEVICE void wait_for_loads() {
  ck_tile::s_waitcnt<kPending>();
}

FA_DEVICE void wait_for_lds() {
  ck_tile::s_waitcnt<ck_tile::waitcnt_arg::kMaxVmCnt, ck_tile::waitcnt_arg::kMaxExpCnt, 0>();
}

// The compiler moves no access to memory across this point. It emits no instruction.
FA_DEVICE void pin_memory() { asm volatile("" : : : "memory"); }

// A block-wide barrier, once at most so many of this wave's global loads and LDS accesses are in flight. Composable
// Kernel's barrier alone does not order memory for the compiler, and newer ones move LDS stores past it.
template <int kPendingLoads, int kPendingLds = ck_tile::waitcnt_arg::kMaxLgkmCnt>
FA_DEVICE void barrier_after() {
  pin_order();
  pin_memory();
  ck_tile::s_waitcnt_barrier<kPendingLoads, ck_tile::waitcnt_arg::kMaxExpCnt, kPendingLds>();
  pin_memory();
  pin_order();
}

// A barrier after all of this wave's LDS accesses. Unlike __syncthreads(), it leaves global loads in flight.
FA_DEVICE void lds_barrier() { barrier_after<ck_tile::waitcnt_arg::kMaxVmCnt, 0>(); }

}  // namespace fa::amd
