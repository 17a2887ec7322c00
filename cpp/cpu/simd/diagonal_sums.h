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

  // Calls `use` with a block's number of diagonals as a constant, so that its terms can stay in
  // registers; or with 0 if they are too many.
  template <class Use>
  [[gnu::always_inline]] auto with_count(int64_t block, const Use& use) const {
    switch (count<0>(block)) {
      case 2:
        return use(std::integral_constant<int, 2>{});
      case 3:
        return use(std::integral_constant<int, 3>{});
      case 4:
        return use(std::integral_constant<int, 4>{});
      case 5:
        return use(std::integral_constant<int, 5>{});
      case 6:
        return use(std::integral_constant<int, 6>{});
      case 7:
        return use(std::integral_constant<int, 7>{});
      case 8:
        return use(std::integral_constant<int, 8>{});
      default:
        return use(std::integral_constant<int, 0>{});
    }
  }

  template <int kCount>
  int32_t count(int64_t block) const {
    return kCount > 0 ? kCount : blocks[block].last - blocks[block].first;
  }

  // Leaves each diagonal's term in `each`, with its mantissa scaled to the sum's exponent.
  template <int kCount>
  [[gnu::always_inline]] Extended gather(int64_t block, const float* row, Extended* each) const {
    const int32_t* origin = origins + blocks[block].first;
    const Extended* weight = weights + blocks[block].first;
    const int64_t size = count<kCount>(block);
    const float* mantissas = row + kWidth;
    const float* exponents = mantissas + half;
    Ints exponent = splat(kZero);
#pragma GCC unroll 8
    for (int64_t i = 0; i < size; ++i) {
      each[i].exponent = load<Ints>(exponents + origin[i]) + weight[i].exponent;
      exponent = max(exponent, each[i].exponent);
    }
    Floats sum = splat(0x1p-60F);  // lost in any real sum, it keeps the mantissa of zero positive
    Floats rest{};
#pragma GCC unroll 8
    for (int64_t i = 0; i < size; ++i) {
      const Floats mantissa = load<Floats>(mantissas + origin[i]) * weight[i].mantissa;
      const Floats ratio = ratio_of(each[i].exponent, exponent);
      each[i].mantissa = mantissa * ratio;
      if (size > kRun) {
        add_keeping(sum, rest, each[i].mantissa);
      } else {
        sum = mul_add(mantissa, ratio, sum);
      }
    }
    return {size > kRun ? sum + rest : sum, exponent};
  }

  [[gnu::always_inline]] Extended sum(int64_t block, const float* row) const {
    return with_count(block, [&](auto count) __attribute__((always_inline)) {
      Extended few[count + 1];  // NOLINT(modernize-avoid-c-arrays)
      return gather<count>(block, row, count > 0 ? few : terms);
    });
  }
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
