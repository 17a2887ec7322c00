#include "cpu/kernels.h"

#include <stdexcept>

namespace asrloss::cpu {

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> available = [] {
    std::vector<const Kernels*> found{&baseline::kernels};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back(&avx2::kernels);
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
        found.push_back(&avx512::kernels);
      }
    }
#endif
    return found;
  }();
  return available;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : available_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace asrloss::cpu
