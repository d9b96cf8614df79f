// RDNA's names and forms for ALU operations that the other files define.
#include "vector.h"

namespace emulator {
namespace {

constexpr std::pair<const char*, const char*> kNewNames[] = {
    {"s_add_co_u32", "s_add_u32"},
    {"s_sub_co_u32", "s_sub_u32"},
    {"s_add_co_i32", "s_add_i32"},
    {"s_sub_co_i32", "s_sub_i32"},
    {"s_add_co_ci_u32", "s_addc_u32"},
    {"s_sub_co_ci_u32", "s_subb_u32"},
    {"s_addk_co_i32", "s_addk_i32"},
    {"s_ctz_i32_b32", "s_ff1_i32_b32"},
    {"s_ctz_i32_b64", "s_ff1_i32_b64"},
    {"s_clz_i32_u32", "s_flbit_i32_b32"},
    {"s_clz_i32_u64", "s_flbit_i32_b64"},
    {"s_cls_i32", "s_flbit_i32"},
    {"s_cls_i32_i64", "s_flbit_i32_i64"},
    {"v_subrev_nc_u32", "v_subrev_u32"},
    {"v_add_co_ci_u32", "v_addc_co_u32"},
    {"v_sub_co_ci_u32", "v_subb_co_u32"},
    {"v_subrev_co_ci_u32", "v_subbrev_co_u32"},
    {"v_mad_co_u64_u32", "v_mad_u64_u32"},
    {"v_mad_co_i64_i32", "v_mad_i64_i32"},
    {"v_ctz_i32_b32", "v_ffbl_b32"},
    {"v_clz_i32_u32", "v_ffbh_u32"},
    {"v_cls_i32", "v_ffbh_i32"},
    {"v_not_b16", "v_not_b32"},
    {"v_and_b16", "v_and_b32"},
    {"v_or_b16", "v_or_b32"},
    {"v_xor_b16", "v_xor_b32"},
    {"v_mul_dx9_zero_f32", "v_mul_legacy_f32"},
    {"v_dot2acc_f32_f16", "v_dot2c_f32_f16"},
    {"v_dot2acc_f32_bf16", "v_dot2c_f32_bf16"},
    {"v_cvt_floor_i32_f32", "v_cvt_flr_i32_f32"},
    {"v_cvt_nearest_i32_f32", "v_cvt_rpi_i32_f32"},
    {"v_cvt_pk_rtz_f16_f32", "v_cvt_pkrtz_f16_f32"},
};

void add_new_names(OpcodeTable& table) {
  for (const auto& [mnemonic, original] : kNewNames) table.alias(mnemonic, original);
  for (const char* stem : {"and", "or"}) {
    for (const char* form : {"b32", "b64", "saveexec_b32", "wrexec_b32"})
      for (const int negated : {0, 1})
        table.alias(format("s_%s_not%d_%s", stem, negated, form), format("s_%sn%d_%s", stem, negated + 1, form));
  }
  for (const char* stem : {"add", "sub"})
    for (const char* type : {"u16", "i16", "u32", "i32"})
      table.alias(format("v_%s_nc_%s", stem, type), format("v_%s_%s", stem, type));
  // gfx12 marks the operations that prefer a number to a NaN.
  for (const char* stem : {"min", "max", "min3", "max3", "med3", "minmax", "maxmin", "pk_min", "pk_max"})
    for (const char* type : {"f16", "f32", "f64"})
      if (const Opcode* original = table.find(format("v_%s_%s", stem, type)))
        table.add(format("v_%s_num_%s", stem, type), *original);
}

// From RDNA3.5 on, the scalar unit has floating-point arithmetic; gfx12 adds transcendentals of scalars.
void add_scalar_floats(OpcodeTable& table) {
  const auto add = [&](const char* prefix, const std::string& name) {
    add_scalar_form(table, prefix + name, "v_" + name);
  };
  for (const std::string type : {"_f16", "_f32"}) {
    for (const char* stem : {"add", "sub", "mul", "fmac", "fmaak", "fmamk", "min", "max", "min_num", "max_num",
                             "minimum", "maximum", "floor", "ceil", "trunc", "rndne"})
      add("s_", stem + type);
    for (const char* relation :
         {"eq", "neq", "lg", "nlg", "lt", "nlt", "le", "nle", "gt", "ngt", "ge", "nge", "o", "u"})
      add("s_", "cmp_" + (relation + type));
    for (const char* stem : {"exp", "log", "rcp", "rsq", "sqrt"}) add("v_s_", stem + type);
  }
  for (const char* name :
       {"cvt_f32_i32", "cvt_f32_u32", "cvt_i32_f32", "cvt_u32_f32", "cvt_f16_f32", "cvt_f32_f16", "cvt_pk_rtz_f16_f32"})
    add("s_", name);
  emulator::add(table, "s_cvt_hi_f32_f16", [](u32 a) { return from_f16(a >> 16); });
  add_scalar_form(table, "s_cvt_hi_f32_f16", "s_cvt_hi_f32_f16");
}

void add_dual_issue(OpcodeTable& table) {
  table.add("v_dual", {"valu", execute_dual});
  for (const std::string name : {"mov_b32", "and_b32", "lshlrev_b32", "add_nc_u32", "add_f32", "sub_f32", "subrev_f32",
                                 "mul_f32", "mul_dx9_zero_f32", "fmac_f32", "fmaak_f32", "fmamk_f32", "min_f32",
                                 "max_f32", "min_num_f32", "max_num_f32", "dot2acc_f32_f16", "dot2acc_f32_bf16"})
    table.alias("v_dual_" + name, "v_" + name);
  add_alias(table, "v_dual_cndmask_b32", "v_cndmask_b32", kReadsVcc);
}

}  // namespace

void add_rdna_opcodes(OpcodeTable& table) {
  add_new_names(table);
  add_scalar_floats(table);
  add_dual_issue(table);
  add_relative_move(table, "v_movrels_b32", 1);
  add_relative_move(table, "v_movreld_b32", 8);
}

}  // namespace emulator
