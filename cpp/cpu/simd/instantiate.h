// Compiles the kernels for the instruction set that the including file describes.
//
// The target is set by pragma, after every shared header, and not by compiler flag. Inline
// functions of those headers are merged across files by the linker, and so must never hold
// instructions that only some processors have. For that reason the headers included last
// include nothing themselves.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/diagonals.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "cpu/scratch.h"
#include "cpu/sweep.h"
#include "cpu/windows.h"
#include "fsa/interrupt.h"

#define ASRLOSS_PRAGMA_TEXT(text) _Pragma(#text)
#define ASRLOSS_PRAGMA(text) ASRLOSS_PRAGMA_TEXT(text)
#define ASRLOSS_NAME_TEXT(name) #name
#define ASRLOSS_NAME(name) ASRLOSS_NAME_TEXT(name)

#if defined(ASRLOSS_TARGET) && defined(__clang__)
ASRLOSS_PRAGMA(clang attribute push(__attribute__((target(ASRLOSS_TARGET))), apply_to = function))
#elif defined(ASRLOSS_TARGET)
#pragma GCC push_options
ASRLOSS_PRAGMA(GCC target(ASRLOSS_TARGET))
#endif

// clang-format off
#include "cpu/simd/vector.h"
#include "cpu/simd/extended.h"
#include "cpu/simd/doubles.h"
#include "cpu/simd/transpose.h"
#include "cpu/simd/emissions.h"
#include "cpu/simd/posteriors.h"
#include "cpu/simd/chunks.h"
#include "cpu/simd/stencils.h"
#include "cpu/simd/chain.h"
#include "cpu/simd/diagonal_sums.h"
#include "cpu/simd/diagonal.h"
#include "cpu/simd/tile_products.h"
#include "cpu/simd/arc_counts.h"
#include "cpu/simd/scaled_weights.h"
#include "cpu/simd/lanes.h"
#include "cpu/simd/scaled_exact.h"
#include "cpu/simd/scaled.h"
#include "cpu/simd/double_rows.h"
#include "cpu/simd/double_sweeps.h"
#include "cpu/simd/windows.h"
#include "cpu/simd/matrix_product.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/transducer.h"
#include "cpu/simd/joiner.h"
// clang-format on

#if defined(ASRLOSS_TARGET) && defined(__clang__)
#pragma clang attribute pop
#elif defined(ASRLOSS_TARGET)
#pragma GCC pop_options
#endif

namespace asrloss::cpu::ASRLOSS_ISA {
// NOLINTNEXTLINE(misc-definitions-in-headers): each namespace is compiled once
const Kernels kernels{ASRLOSS_NAME(ASRLOSS_ISA),
                      kWidth,
                      ASRLOSS_NARROWER,
                      score_ctc,
                      score_loops,
                      score_extended,
                      score_scaled,
                      score_in_doubles<float>,
                      score_in_doubles<double>,
                      sweep_windows,
                      add_float_product,
                      add_double_product,
                      softmax,
                      sweep_grid,
                      bound_frame};
}  // namespace asrloss::cpu::ASRLOSS_ISA
