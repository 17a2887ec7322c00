// The vectorised kernels. One source, in simd/, is compiled once per instruction set.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cpu/problem.h"
#include "cpu/tiles.h"
#include "fsa/graph.h"
#include "fsa/scoring.h"
#include "fsa/topology.h"
#include "fsa/totals.h"
#include "fsa/transducer.h"

namespace asrloss::cpu {

// A log total, or nothing if the kernel cannot vouch for it and a wider one has to take over.
using Total = std::optional<LogTotal>;

// out += factor * left * right, for (rows, depth) times (depth, columns). `rows` is a multiple of
// kTileRows. The rows of `right` and `out` are contiguous, and have room for whole vectors.
template <class Real>
struct Product {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  const Real* left;
  int64_t row_stride;
  int64_t depth_stride;
  const Real* right;
  int64_t right_stride;
  double factor;
  double* out;
  int64_t out_stride;
};

inline bool is_mask(double x) { return is_huge(x) && is_finite(x); }

// As `score_in_logs` (log_domain.h), but it cannot vouch for huge scores or weights, or for NaN.
template <class Real>
using ScoreInDoubles = Total (*)(const Graph& graph, const double* weights,
                                 const Utterance<Real>& utterance, int32_t levels,
                                 Semiring semiring, std::vector<int32_t>* tokens);

struct Windows;  // windows.h
struct WindowPass;

struct Kernels {
  const char* name;
  int width;
  // The same arithmetic, bit for bit, in half the lanes; null if there is none.
  const Kernels* narrower;

  // `levels` of checkpoints (rows.h) are at least one.
  Total (*score_ctc)(const CtcChain& chain, const Utterance<float>& utterance, int32_t levels);
  // `weights` holds the arcs' log weights, none of them NaN or +inf. For `score_loops`, the graph
  // is a chain of loops.
  Total (*score_loops)(const Graph& graph, const double* weights, const Utterance<float>& utterance,
                       int32_t levels);
  Total (*score_extended)(const Graph& graph, const double* weights,
                          const Utterance<float>& utterance, int32_t levels);
  // Scores up to `width` utterances at once. Their counts, if wanted, are the lanes of one aligned
  // array of (arcs + 1) vectors.
  void (*score_scaled)(const Graph& graph, const Tiles& tiles, const double* weights,
                       Range<Utterance<float>> utterances, int32_t levels, Total* totals);
  ScoreInDoubles<float> score_floats_in_doubles;
  ScoreInDoubles<double> score_doubles;
  void (*sweep_windows)(const Windows& windows, const WindowPass& pass, int64_t group);
  void (*add_float_product)(const Product<float>& product);
  void (*add_double_product)(const Product<double>& product);
  transducer::Softmax (*softmax)(const float* logits, int64_t count, double factor, float* out);
  double (*sweep_grid)(const transducer::Grids& grids, const transducer::Sweep& sweep, int64_t n);
  void (*bound_frame)(const transducer::Grids& grids, const transducer::Joiner& joiner, int64_t n,
                      int64_t t, float* units, const transducer::Weights& weights);
};

namespace baseline {
extern const Kernels kernels;
}
#ifdef __x86_64__
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
#endif

// Those that this processor can run, the fastest last.
const std::vector<const Kernels*>& available_kernels();
// Throws std::invalid_argument unless `name` is available.
const Kernels& find_kernels(const std::string& name);

}  // namespace asrloss::cpu
