// The op schemas. They grow only by trailing arguments with defaults.
#include <torch/csrc/stable/library.h>

#include "host/args/option_table.h"

STABLE_TORCH_LIBRARY_FRAGMENT(flash_attn, m) {
  // Returns (out, lse).
  m.def("fwd(Tensor q, Tensor k, Tensor v" FA_OPTIONS_SCHEMA ") -> (Tensor, Tensor)");
  // Overwrites out and returns the LSE.
  m.def("_fwd_into(Tensor q, Tensor k, Tensor v, Tensor(a!) out" FA_OPTIONS_SCHEMA ") -> Tensor");
  // Overwrites dq, dk and dv, and the contiguous gradients of attn_mask and alibi_slopes if they are given.
  // Returns sum(dout * out) - dlse for each row, contiguous and shaped like the LSE.
  m.def(
      "_bwd_into(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor(a!) dq, "
      "Tensor(b!) dk, Tensor(c!) dv" FA_OPTIONS_SCHEMA ", Tensor(d!)? dmask=None, Tensor(e!)? dslopes=None) -> Tensor");
  // Appends k and v to the caches, if given, from position seqused_k on, and attends to them. Returns (out, lse).
  m.def(
      "_fwd_kvcache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k=None, Tensor? v=None, "
      "Tensor? cu_seqlens_k_new=None, Tensor? rotary_cos=None, Tensor? rotary_sin=None, Tensor? rotary_seqlens=None, "
      "bool rotary_interleaved=True" FA_OPTIONS_SCHEMA ") -> (Tensor, Tensor)");
  // Rotates x in place: (batch, length, heads, size), or (tokens, heads, size) with cu_seqlens. A token's position is
  // its index in its sequence, plus offset, plus that sequence's entry of offsets.
  m.def(
      "_rotary_(Tensor(a!) x, Tensor cos, Tensor sin, SymInt offset=0, Tensor? offsets=None, "
      "Tensor? cu_seqlens=None, bool interleaved=False, bool conjugate=False) -> ()");
}
