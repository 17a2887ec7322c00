#ifdef __x86_64__
#define ASRLOSS_ISA avx2
#define ASRLOSS_TARGET "avx2,fma"
#define ASRLOSS_WIDTH 8
#define ASRLOSS_NARROWER nullptr
#include "cpu/simd/instantiate.h"
#endif
