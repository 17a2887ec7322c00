// What the graph algorithms read: structure in k2's form, checked.
//
// State 0 starts, the last state is final, and exactly the arcs that enter it have label -1.
// States are numbered within each graph; arcs are numbered across all the graphs of a vector.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "fsa/arcs.h"

namespace asrloss::algorithms {

constexpr int32_t kEpsilonLabel = 0;
constexpr int32_t kNoArc = -1;

// Labels compare as unsigned numbers, so that epsilon comes first and -1 last.
inline uint32_t rank_of(int32_t label) { return static_cast<uint32_t>(label); }

// Throws unless the `count` splits rise from 0 to `size`, which 32 bits must hold.
void check_splits(const int64_t* splits, int64_t count, int64_t size);

// One graph of a vector. It borrows the arcs.
class Graph : public ArcList<Range<UnweightedArc>> {
 public:
  // Throws unless arcs [begin, end) are in k2's form and in order of their source. `position` is
  // the graph's place in its vector, or -1 for a single graph.
  Graph(Range<UnweightedArc> arcs, int32_t begin, int32_t end, int32_t num_states,
        int64_t position);

  bool empty() const { return num_states() == 0; }
  int32_t final_state() const { return num_states() - 1; }

  // Throws std::invalid_argument, naming the graph if it is one of a vector.
  [[noreturn]] void fail(const std::string& cause) const;
  // Fails, naming the arc, if a score is NaN or +inf. `scores` is indexed by arc.
  void check_scores(const double* scores) const;

 private:
  int64_t position_;
};

}  // namespace asrloss::algorithms
