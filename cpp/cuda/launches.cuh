// The steps of a call, each defined beside its kernels. They throw std::runtime_error.
#pragma once

#include "cuda/threads.cuh"

namespace asrloss::cuda {

void prepare(const Plan& plan, cudaStream_t stream);
void sweep_lanes(const Call& call, const Lanes& lanes, cudaStream_t stream);
void certify_lanes(const Call& call, const Lanes& lanes, cudaStream_t stream);
void sweep_wave(const Plan& plan, const Wave& wave, cudaStream_t stream);
void find_occupancies(const Call& call, const Wave& wave, cudaStream_t stream);
void trace_best_paths(const Call& call, const Wave& wave, cudaStream_t stream);
void judge(const Call& call, cudaStream_t stream);
void reduce_losses(const Call& call, const Extra& extra, void* value, cudaStream_t stream);

void write_score_gradient(const Call& call, const void* upstream, const ScoreArray& gradient,
                          cudaStream_t stream);
void add_parameter_gradient(const Call& call, const void* upstream, int64_t term, const Uses& uses,
                            Span<double> gradient, cudaStream_t stream);

}  // namespace asrloss::cuda
