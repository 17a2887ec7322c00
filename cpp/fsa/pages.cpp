#include "fsa/pages.h"

#include <sys/mman.h>

#include <memory>

namespace asrloss {

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes < 2 * kHugePage || std::align(kHugePage, kHugePage, data, bytes) == nullptr) return;
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // only a hint, so failure is fine
#endif
}

}  // namespace asrloss
