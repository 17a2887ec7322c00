#ifdef __x86_64__
#define ASRLOSS_ISA avx512
#define ASRLOSS_TARGET "avx2,fma,avx512f,avx512dq"
#define ASRLOSS_WIDTH 16
#define ASRLOSS_NARROWER (&avx2::kernels)
#include "cpu/simd/instantiate.h"
#endif
