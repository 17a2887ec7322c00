#include "algorithms/graph.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace asrloss::algorithms {

void check_splits(const int64_t* splits, int64_t count, int64_t size) {
  if (count == 0 || splits[0] != 0 || splits[count - 1] != size ||
      !std::is_sorted(splits, splits + count)) {
    throw std::invalid_argument("the row splits do not match the data");
  }
  narrow(size);
}

Graph::Graph(Range<UnweightedArc> arcs, int32_t begin, int32_t end, int32_t num_states,
             int64_t position)
    : ArcList(arcs, num_states), position_(position) {
  if (num_states == 1) fail("state 0 is the start state and cannot be the final state");
  const int32_t last = num_states - 1;
  int32_t previous = 0;
  index(begin, end, [&](int32_t i) {
    const auto [source, destination, label] = arcs.first[i];
    if (source < previous || source >= last || destination < 0 || destination > last ||
        label < kFinal || (label == kFinal) != (destination == last)) {
      fail("arc " + std::to_string(i - begin) + ": the arc " + std::to_string(source) + " -> " +
           std::to_string(destination) + " with label " + std::to_string(label) +
           " is not valid in a graph whose final state is " + std::to_string(last));
    }
    previous = source;
  });
}

void Graph::fail(const std::string& cause) const {
  throw std::invalid_argument(position_ < 0 ? cause
                                            : "graph " + std::to_string(position_) + ": " + cause);
}

void Graph::check_scores(const double* scores) const {
  for (int32_t i = begin(); i < end(); ++i) {
    if (!(scores[i] < std::numeric_limits<double>::infinity())) {
      fail("arc " + std::to_string(i - begin()) + ", from state " +
           std::to_string((*this)[i].source) + ", has the score " +
           (std::isnan(scores[i]) ? "NaN" : "+inf") + ", so there is no best path to keep");
    }
  }
}

}  // namespace asrloss::algorithms
