#pragma once

#include <cstddef>

namespace asrloss {

// Asks for huge pages under a large buffer that is about to be written. Faulting in small pages
// can cost more than the arithmetic.
void prefer_huge_pages(void* data, size_t bytes);

}  // namespace asrloss
