// The op schemas. They grow only by trailing arguments with defaults.
#include <torch/csrc/stable/library.h>

#define FA_ATTENTION_OPTIONS                                                                                       \
  "float? softmax_scale=None, bool causal=False, SymInt window_left=-1, SymInt window_right=-1, "                  \
  "float softcap=0.0, Tensor? alibi_slopes=None, Tensor? sink=None, float dropout_p=0.0, Tensor? rng_state=None, " \
  "bool deterministic=False, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, SymInt max_seqlen_q=0, "        \
  "SymInt max_seqlen_k=0, Tensor? seqused_k=None"

#define FA_DESCALES "Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None"

#define FA_QUANTIZATION "str? quantization=None"

STABLE_TORCH_LIBRARY_FRAGMENT(flash_attn, m) {
  // Returns (out, lse).
  m.def("fwd(Tensor q, Tensor k, Tensor v, " FA_ATTENTION_OPTIONS ", " FA_DESCALES ", " FA_QUANTIZATION
        ") -> (Tensor, Tensor)");
  // Overwrites out and returns the LSE. Also reads paged and left-padded keys, and so has no backward.
  m.def("_fwd_into(Tensor q, Tensor k, Tensor v, Tensor(a!) out, " FA_ATTENTION_OPTIONS ", " FA_DESCALES
        ", Tensor? leftpad_k=None, Tensor? block_table=None, int num_splits=0, " FA_QUANTIZATION ") -> Tensor");
  // Overwrites dq, dk and dv. Returns sum(dout * out) - dlse for each row, contiguous and shaped like the LSE.
  m.def(
      "_bwd_into(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor(a!) dq, "
      "Tensor(b!) dk, Tensor(c!) dv, " FA_ATTENTION_OPTIONS ", " FA_QUANTIZATION ") -> Tensor");
  // Appends k and v to the caches, if given, and attends to them. Returns (out, lse).
  m.def(
      "_fwd_kvcache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k=None, Tensor? v=None, "
      "Tensor? rotary_cos=None, Tensor? rotary_sin=None, Tensor? cache_seqlens=None, Tensor? cache_batch_idx=None, "
      "Tensor? cache_leftpad=None, Tensor? block_table=None, float? softmax_scale=None, bool causal=False, "
      "SymInt window_left=-1, SymInt window_right=-1, float softcap=0.0, bool rotary_interleaved=True, "
      "Tensor? alibi_slopes=None, int num_splits=0, Tensor? sink=None, " FA_DESCALES ") -> (Tensor, Tensor)");
  // Rotates x in place: (batch, length, heads, size), or (tokens, heads, size) with cu_seqlens. A token's position is
  // its index in its sequence, plus offset, plus that sequence's entry of offsets.
  m.def(
      "_rotary_(Tensor(a!) x, Tensor cos, Tensor sin, SymInt offset=0, Tensor? offsets=None, "
      "Tensor? cu_seqlens=None, bool interleaved=False, bool conjugate=False) -> ()");
}
