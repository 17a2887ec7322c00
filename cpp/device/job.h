// One call of the scoring primitive on a GPU. This is the host's part: it checks all that the
// kernels will index, and plans their memory and their launches (cuda/call.h).
//
// The caller provides three blocks of device memory: a table, which it uploads and keeps until the
// last gradient; results, which it keeps as long; and scratch, which only `forward` needs.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/request.h"
#include "cuda/call.h"
#include "device/packed.h"

namespace asrloss::device {

struct Limits {
  int32_t shared_bytes;  // for one block
  int64_t row_bytes;     // past this, items take turns with the memory for rows; a budget lowers it
  // A shared graph with this many arcs for each stage starts in the scaled tier. With 0 every one
  // does, with a whole warp of lanes even past `row_bytes`.
  int64_t scaled_arcs;
};

class Job {
 public:
  // `graphs` has those of each term, already written. Throws as Request::check does.
  Job(Request request, std::vector<std::shared_ptr<const PackedGraphs>> graphs,
      const cuda::Library& library, const Limits& limits);

  int64_t bytes() const { return table_bytes_; }
  int64_t result_bytes() const { return result_bytes_; }
  int64_t scratch_bytes() const { return scratch_bytes_; }

  // Writes to `staging` the table that the caller must copy to `device`.
  void write(Address staging, Address device);

  // These mirror cpu::Job, but only queue their work. They throw std::runtime_error if they cannot.
  void forward(Address results, Address scratch, const Extra& extra, void* value,
               cuda::Queue queue);
  void backward(Address results, const void* upstream, const ScoreArray& gradient,
                const std::vector<ParameterGradient>& parameters, cuda::Queue queue) const;

  // From a copy of the results in host memory.
  std::vector<std::vector<int32_t>> tokens(Address results) const;

 private:
  const PackedGraph& graph_of(int64_t item) const;
  bool starts_scaled(int64_t term) const;
  void add_items();
  void plan_rows();
  void add_lanes(int64_t term);
  void add_waves(cuda::Tier tier);
  cuda::Wave empty_wave(cuda::Tier tier, int64_t first) const;
  int64_t row_bytes(cuda::Tier tier, int64_t item) const;

  void lay_out_table(Arena& arena);
  cuda::Results lay_out_results(Arena& arena) const;
  void lay_out_scratch(Arena& arena);
  cuda::Call call_with(Address results) const;

  Request request_;
  std::vector<std::shared_ptr<const PackedGraphs>> graphs_;
  const cuda::Library* library_;
  Limits limits_;

  std::vector<cuda::Item> items_;
  std::vector<cuda::Weights> weights_;
  std::vector<cuda::Lanes> lanes_;
  std::vector<cuda::Wave> waves_;
  cuda::Plan plan_;

  // In elements.
  int64_t num_times_ = 0;
  int64_t num_entries_ = 0;
  int64_t num_links_ = 0;
  int64_t num_reals_ = 0;
  int64_t num_tokens_ = 0;

  int64_t rows_bytes_ = 0;
  int64_t table_bytes_ = 0;
  int64_t result_bytes_ = 0;
  int64_t scratch_bytes_ = 0;
};

}  // namespace asrloss::device
