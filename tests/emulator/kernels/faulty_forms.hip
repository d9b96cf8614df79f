// Each of gfx950's faulty forms, beside a sound twin. The kernel is only disassembled.
#include <hip/hip_runtime.h>

// v_mfma_scale_f32_32x32x64_f8f6f4, whose second word names its scales. The assembler refuses scalar ones.
#define SCALED_MFMA(scales) asm volatile(".long 0xd3ac0000, " #scales ", 0xd3ae0800, 0x04023110")

__global__ void forms_kernel() {
  asm volatile("v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[0:1] op_sel:[0,1,0]");
  asm volatile("v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[0:1] op_sel_hi:[1,0,1]");
  SCALED_MFMA(0x24204);  // s4, v33
  SCALED_MFMA(0x00920);  // v32, s4
  SCALED_MFMA(0x24320);  // v32, v33
}
