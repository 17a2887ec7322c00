// The order of a call's launches, behind an interface that lets no exception through.
#include "cuda/launches.cuh"

namespace asrloss::cuda {
namespace {

template <class Work>
const char* on_device(int32_t device, const Work& work) {
  thread_local std::string message;
  try {
    check(cudaSetDevice(device), "starting CUDA");
    work();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue.stream); }

__global__ void nothing(int /*unused*/) {}

const char* probe(int32_t device, int32_t* shared_bytes) {
  return on_device(device, [&] {
    cudaFuncAttributes attributes{};  // asking for them loads the code
    check(cudaFuncGetAttributes(&attributes, nothing), "loading the kernels");
    check(cudaDeviceGetAttribute(shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          "asking for the size of shared memory");
  });
}

const char* forward(const Plan& plan, const Extra& extra, void* value, Queue queue) {
  return on_device(queue.device, [&] {
    const Call& call = plan.call;
    cudaStream_t stream = stream_of(queue);
    const bool finds_paths = call.semiring == Semiring::kTropical;
    prepare(plan, stream);
    if (finds_paths) {
      clear(call.results.reals, stream);
      clear(call.results.tokens, stream);
    }
    for (int64_t i = 0; i < plan.lanes.size; ++i) {
      sweep_lanes(call, plan.lanes[i], stream);
      certify_lanes(call, plan.lanes[i], stream);
    }
    for (int64_t i = 0; i < plan.waves.size; ++i) {
      const Wave& wave = plan.waves[i];
      sweep_wave(plan, wave, stream);
      if (wave.stores) (finds_paths ? trace_best_paths : find_occupancies)(call, wave, stream);
    }
    judge(call, stream);
    reduce_losses(call, extra, value, stream);
  });
}

const char* backward_to_scores(const Call& call, const void* upstream, const ScoreArray& gradient,
                               Queue queue) {
  return on_device(queue.device,
                   [&] { write_score_gradient(call, upstream, gradient, stream_of(queue)); });
}

const char* backward_to_parameters(const Call& call, const void* upstream, int64_t term,
                                   const Uses& uses, Span<double> gradient, Queue queue) {
  return on_device(queue.device, [&] {
    add_parameter_gradient(call, upstream, term, uses, gradient, stream_of(queue));
  });
}

}  // namespace
}  // namespace asrloss::cuda

const asrloss::cuda::Library* asrloss_cuda_library() {
  using namespace asrloss::cuda;
  static const Library library{probe, forward, backward_to_scores, backward_to_parameters};
  return &library;
}
