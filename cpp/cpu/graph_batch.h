#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "cpu/tiles.h"
#include "fsa/topology.h"

namespace asrloss::cpu {

// One graph for each utterance, or one for them all. It never changes, so threads can share it.
class GraphBatch {
 public:
  explicit GraphBatch(std::vector<AnyGraph> each) : graphs_(std::move(each)) {}
  explicit GraphBatch(Graph shared) : is_shared_(true) { graphs_.emplace_back(std::move(shared)); }

  bool is_shared() const { return is_shared_; }
  int64_t size() const { return static_cast<int64_t>(graphs_.size()); }
  const AnyGraph& operator[](int64_t utterance) const {
    return graphs_[is_shared_ ? 0 : utterance];
  }

  const std::vector<int32_t>& columns(int64_t utterance) const {
    const AnyGraph& graph = (*this)[utterance];
    const auto* chain = std::get_if<CtcChain>(&graph);
    return chain != nullptr ? chain->columns : std::get<Graph>(graph).columns;
  }

  // The shared graph's tiles, made on first use.
  const Tiles& tiles() const {
    std::call_once(tiled_, [&] { tiles_ = std::make_unique<Tiles>(std::get<Graph>(graphs_[0])); });
    return *tiles_;
  }

 private:
  std::vector<AnyGraph> graphs_;
  bool is_shared_ = false;
  mutable std::once_flag tiled_;
  mutable std::unique_ptr<Tiles> tiles_;
};

}  // namespace asrloss::cpu
