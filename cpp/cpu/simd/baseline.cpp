// What every processor has: SSE2 on x86-64, NEON on Arm.
#define ASRLOSS_ISA baseline
#define ASRLOSS_WIDTH 4
#define ASRLOSS_NARROWER nullptr
#include "cpu/simd/instantiate.h"
