// The dense matrix product of cpu/kernels.h.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

inline void add_to(double* out, Doubles factor, const Doubles& values) {
  store(out, mul_add(factor, values, load<Doubles>(out)));
}

inline void add_to(double* out, Doubles factor, const Floats& values) {
  add_to(out, factor, widen(values, 0));
  add_to(out + kHalf, factor, widen(values, kHalf));
}

// Each run of kRun terms is summed in registers, for kTileRows rows at once, and then in float64.
template <class Vector, class Real>
void add_product(const Product<Real>& given) {
  const FlushSubnormals flush;
  const Product<Real> product = given;  // which no store can change
  const Doubles factor = splat(product.factor);
  for (int64_t first = 0; first < product.depth; first += kRun) {
    const int64_t last = std::min(first + kRun, product.depth);
    for (int64_t column = 0; column < product.columns; column += sizeof(Vector) / sizeof(Real)) {
      for (int64_t row = 0; row < product.rows; row += kTileRows) {
        TileOf<Vector> sums;
        clear(sums);
        for (int64_t k = first; k < last; ++k) {
          const Real* left = product.left + row * product.row_stride + k * product.depth_stride;
          const auto right = load<Vector>(product.right + k * product.right_stride + column);
#pragma GCC unroll 8
          for (int i = 0; i < kTileRows; ++i) {
            sums.rows[i] = mul_add(splat(left[i * product.row_stride]), right, sums.rows[i]);
          }
        }
#pragma GCC unroll 8
        for (int i = 0; i < kTileRows; ++i) {
          add_to(product.out + (row + i) * product.out_stride + column, factor, sums.rows[i]);
        }
      }
    }
  }
}

inline void add_float_product(const Product<float>& product) { add_product<Floats>(product); }
inline void add_double_product(const Product<double>& product) { add_product<Doubles>(product); }

}  // namespace asrloss::cpu::ASRLOSS_ISA
