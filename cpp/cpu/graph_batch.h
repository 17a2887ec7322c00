#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/tiles.h"
#include "cpu/twins.h"
#include "fsa/topology.h"

namespace asrloss::cpu {

// One graph for each utterance, or one for them all. It never changes, so threads can share it.
class GraphBatch {
 public:
  explicit GraphBatch(std::vector<AnyGraph> each) : graphs_(std::move(each)) {}
  explicit GraphBatch(Graph shared) : is_shared_(true) { graphs_.emplace_back(std::move(shared)); }
  // ASG's denominator. The CPU reads its matrix (transitions.h), so arcs are made only on demand.
  explicit GraphBatch(Topology asg)
      : is_shared_(true), matrix_columns_(asg.num_columns), asg_(std::move(asg)) {
    std::iota(matrix_columns_.begin(), matrix_columns_.end(), 0);
  }

  bool is_shared() const { return is_shared_; }
  bool is_matrix() const { return !matrix_columns_.empty(); }
  int64_t size() const { return is_shared_ ? 1 : static_cast<int64_t>(graphs_.size()); }

  const AnyGraph& operator[](int64_t utterance) const {
    if (is_matrix()) {
      std::call_once(expanded_, [&] { graphs_.emplace_back(asg_.denominator(nullptr)); });
    }
    return graphs_[is_shared_ ? 0 : utterance];
  }

  const std::vector<int32_t>& columns(int64_t utterance) const {
    if (is_matrix()) return matrix_columns_;
    const CtcChain* chain = chain_of(utterance);
    return chain != nullptr ? chain->columns : graph_of(utterance).columns;
  }

  int64_t num_parameters(int64_t utterance) const {
    if (is_matrix()) return (asg_.num_columns + int64_t{1}) * asg_.num_columns;
    return chain_of(utterance) != nullptr ? 0 : graph_of(utterance).num_parameters;
  }

  // Those of a CTC chain count for nothing.
  int64_t num_arcs(int64_t utterance) const {
    if (is_matrix()) return num_parameters(utterance);
    return chain_of(utterance) != nullptr ? 0 : graph_of(utterance).num_arcs();
  }

  // The fewest frames of any path, or kUnreachable.
  int32_t fewest_frames(int64_t utterance) const {
    if (is_matrix()) return 0;
    const CtcChain* chain = chain_of(utterance);
    return chain != nullptr ? chain->fewest_frames()
                            : frames_from_start(graph_of(utterance)).back();
  }

  // The shared graph's tiles. They are made on first use, and again when its twins change.
  std::shared_ptr<const Tiles> tiles(const double* parameters, bool wants_counts) const {
    std::call_once(compared_, [&] { twins_ = std::make_unique<Twins>(graph_of(0)); });
    std::vector<int32_t> leaders = twins_->leaders(parameters);
    const std::scoped_lock lock(tiling_);
    if (!tiles_ || tiles_->leaders != leaders || (wants_counts && !tiles_->can_count())) {
      tiles_ = std::make_shared<Tiles>(graph_of(0), std::move(leaders), wants_counts);
    }
    return tiles_;
  }

 private:
  const CtcChain* chain_of(int64_t n) const { return std::get_if<CtcChain>(&(*this)[n]); }
  const Graph& graph_of(int64_t n) const { return std::get<Graph>((*this)[n]); }

  mutable std::vector<AnyGraph> graphs_;
  bool is_shared_ = false;
  std::vector<int32_t> matrix_columns_;
  Topology asg_;
  mutable std::once_flag expanded_;
  mutable std::once_flag compared_;
  mutable std::unique_ptr<Twins> twins_;
  mutable std::mutex tiling_;
  mutable std::shared_ptr<const Tiles> tiles_;
};

}  // namespace asrloss::cpu
