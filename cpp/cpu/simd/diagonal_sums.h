// The sum over the arcs into a block of nodes (diagonals.h), in extended range.
//
// A row is all its mantissas and then all its exponents, each with a block of zeros on both sides,
// since a diagonal's load may begin or end outside the nodes.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

struct DiagonalSums {
  const Diagonals::Block* blocks;
  const int32_t* origins;
  const Extended* weights;
  Extended* terms;  // room for those of any block
  int64_t half;     // of a row
  int32_t frames;

  Extended read(const float* row, int64_t position) const {
    return {load<Floats>(row + kWidth + position), load<Ints>(row + half + kWidth + position)};
  }

  void write(float* row, int64_t block, Extended value) const {
    store(row + (block + 1) * kWidth, value.mantissa);
    store(row + half + (block + 1) * kWidth, value.exponent);
  }

  // Rows mostly follow one another, so this is the block `frames_on` frames later.
  [[gnu::always_inline]] void prefetch(const float* row, int64_t block, int64_t frames_on) const {
    const float* mantissas = row + 2 * half * frames_on + (block + 1) * kWidth;
    __builtin_prefetch(mantissas);
    __builtin_prefetch(mantissas + half);
  }

  // Whether a path can be in the block at time t and still end in time.
  bool is_live(int64_t block, int32_t t) const {
    return blocks[block].earliest <= t && blocks[block].remaining <= frames - t;
  }

  // A block's diagonals. A kCount other than 0 promises their number, and keeps terms in registers.
  template <int kCount>
  int32_t count(int64_t block) const {
    return kCount > 0 ? kCount : blocks[block].last - blocks[block].first;
  }

  // Leaves each diagonal's term in `each`.
  template <int kCount>
  [[gnu::always_inline]] Extended gather(int64_t block, const float* row, Extended* each) const {
    const int32_t first = blocks[block].first;
    const int32_t size = count<kCount>(block);
    Ints exponent = splat(kZero);
#pragma GCC unroll 4
    for (int32_t i = 0; i < size; ++i) {
      const Extended source = read(row, origins[first + i]);
      const Extended term{source.mantissa * weights[first + i].mantissa,
                          source.exponent + weights[first + i].exponent};
      exponent = max(exponent, term.exponent);
      each[i] = term;
    }
    Floats sum = splat(0x1p-60F);  // lost in any real sum, it keeps the mantissa of zero positive
    if (size > kRun) {
      Floats rest{};
      for (int32_t i = 0; i < size; ++i) add_keeping(sum, rest, scaled_to(each[i], exponent));
      return {sum + rest, exponent};
    }
#pragma GCC unroll 4
    for (int32_t i = 0; i < size; ++i) {
      sum =
          mul_add(each[i].mantissa, from_biased_exponent(each[i].exponent - (exponent - 127)), sum);
    }
    return {sum, exponent};
  }

  [[gnu::always_inline]] Extended sum(int64_t block, const float* row) const {
    Extended few[3];  // NOLINT(modernize-avoid-c-arrays)
    switch (count<0>(block)) {
      case 2:
        return gather<2>(block, row, few);
      case 3:
        return gather<3>(block, row, few);
      default:
        return gather<0>(block, row, terms);
    }
  }
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
