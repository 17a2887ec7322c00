// Finds the dense blocks of a sparse matrix, by putting rows that read the same sources together.
//
// In a topology composed with an n-gram, the states that follow one history all read the states
// that end in it, however the graph numbers them.
#pragma once

#include <cstdint>
#include <vector>

namespace asrloss::cpu {

// `rows` holds the sources of each, which lie below `num_sources`, and has the longest rows first.
// Returns their indices in an order in which each `size` in turn share many sources, or nothing if
// the first rows show that few do. It is greedy, and linear in the entries.
std::vector<int32_t> order_by_kin(const std::vector<std::vector<int32_t>>& rows,
                                  int32_t num_sources, int size);

}  // namespace asrloss::cpu
