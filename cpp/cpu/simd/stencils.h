// The topologies of chain.h: one frame's recursion over a group of positions, and its derivative.
//
// Position i has l[i], the weight of the paths that are in token i, and reads only l[i - 1] of the
// others. Each position has one weight w[i], which is at most 1.
#pragma once

namespace asrloss::cpu::ASRLOSS_ISA {

// A value for each position of a group. Position i is in lane i / kVectors of vector i % kVectors,
// so that only one vector has to be shifted.
struct Positions {
  static constexpr int kVectors = kGroup / kHalf;
  Doubles vectors[kVectors];  // NOLINT(modernize-avoid-c-arrays)

  Doubles& operator[](int vector) { return vectors[vector]; }
  Doubles operator[](int vector) const { return vectors[vector]; }

  // These take a position of the whole chain.
  double get(int32_t position) const {
    return vectors[position % kVectors][position % kGroup / kVectors];
  }
  void set(int32_t position, double value) {
    vectors[position % kVectors][position % kGroup / kVectors] = value;
  }

  // What lies before vector 0, where `edge` lies before the group.
  Doubles before_first(double edge) const {
    return window<kHalf - 1>(splat(edge), vectors[kVectors - 1]);
  }

  // Adds to each position the term of the next, and returns the first position's.
  [[gnu::always_inline]] double add_next(const Positions& terms, double edge) {
    for (int v = 1; v < kVectors; ++v) vectors[v - 1] += terms[v];
    vectors[kVectors - 1] += window<1>(terms[0], splat(edge));
    return terms[0][0];
  }
};

// Standard CTC. b[i] is the blank before token i, and w[i] is 0 if that token repeats the last:
//
//   b'[i] = (b[i] + l[i - 1]) e[blank]
//   l'[i] = (l[i] + b[i] + w[i] l[i - 1]) e[token i]
struct CtcStencil {
  static constexpr int kRows = 2;  // l, and then b

  [[gnu::always_inline]] static void forward(Positions* rows, double edge, const Positions& weights,
                                             double blank, const Positions& emitted) {
    Positions& tokens = rows[0];
    Positions& blanks = rows[1];
    Doubles previous = tokens.before_first(edge);
    for (int v = 0; v < Positions::kVectors; ++v) {
      const Doubles all = mul_add(previous, weights[v], tokens[v] + blanks[v]);
      blanks[v] = (blanks[v] + previous) * blank;
      previous = tokens[v];
      tokens[v] = all * emitted[v];
    }
  }

  // Takes the derivative by the next group's edge, and returns that by this one's.
  [[gnu::always_inline]] static double backward(Positions* rows, double edge,
                                                const Positions& weights, double blank,
                                                const Positions& emitted) {
    Positions& tokens = rows[0];
    Positions& blanks = rows[1];
    Positions by_previous;  // NOLINT(*-member-init)
    for (int v = 0; v < Positions::kVectors; ++v) {
      const Doubles by_sum = blanks[v] * blank;
      tokens[v] *= emitted[v];
      blanks[v] = by_sum + tokens[v];
      by_previous[v] = mul_add(tokens[v], weights[v], by_sum);
    }
    return tokens.add_next(by_previous, edge);
  }
};

// Tokens with a self-loop each and no blank, as in ASG:
//
//   l'[i] = (w[i] l[i] + l[i - 1]) e[token i]
struct LoopStencil {
  static constexpr int kRows = 1;

  [[gnu::always_inline]] static void forward(Positions* rows, double edge, const Positions& weights,
                                             double /*blank*/, const Positions& emitted) {
    Positions& tokens = rows[0];
    Doubles previous = tokens.before_first(edge);
    for (int v = 0; v < Positions::kVectors; ++v) {
      const Doubles all = mul_add(tokens[v], weights[v], previous);
      previous = tokens[v];
      tokens[v] = all * emitted[v];
    }
  }

  [[gnu::always_inline]] static double backward(Positions* rows, double edge,
                                                const Positions& weights, double /*blank*/,
                                                const Positions& emitted) {
    Positions& tokens = rows[0];
    Positions by_previous;  // NOLINT(*-member-init)
    for (int v = 0; v < Positions::kVectors; ++v) {
      by_previous[v] = tokens[v] * emitted[v];
      tokens[v] = by_previous[v] * weights[v];
    }
    return tokens.add_next(by_previous, edge);
  }
};

}  // namespace asrloss::cpu::ASRLOSS_ISA
