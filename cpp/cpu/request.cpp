#include "cpu/request.h"

#include <stdexcept>
#include <string>

namespace asrloss {

void Request::check() const {
  const auto refuse = [](int64_t n, const std::string& why) {
    throw std::invalid_argument("utterance " + std::to_string(n) + ": " + why);
  };
  for (int64_t n = 0; n < size(); ++n) {
    const Segment& segment = segments[n];
    if (segment.sequence < 0 || segment.sequence >= scores.sequences || segment.start < 0 ||
        segment.length < 0 || segment.length > scores.frames - segment.start) {
      refuse(n, "its segment lies outside scores");
    }
    if (segment.length >= 1 << 30) refuse(n, "it has 2^30 frames or more");
  }
  if (levels.data != nullptr && (levels.sequences != scores.sequences ||
                                 levels.frames != scores.frames || levels.columns != 1)) {
    throw std::invalid_argument("the levels do not have the frames of the scores");
  }
  if (loss.reduction == Reduction::kMean && target_lengths.size() != segments.size()) {
    throw std::invalid_argument("a mean needs the length of each target");
  }
  for (const Term& term : terms) {
    const cpu::GraphBatch& graphs = *term.graphs;
    if (!graphs.is_shared() && graphs.size() != size()) {
      throw std::invalid_argument("there are " + std::to_string(graphs.size()) + " graphs for " +
                                  std::to_string(size()) + " utterances");
    }
    for (int64_t n = 0; n < size(); ++n) {
      const std::vector<int32_t>& columns = graphs.columns(n);
      if (!columns.empty() && columns.back() >= scores.columns) {
        refuse(n, "its graph reads class " + std::to_string(columns.back()) +
                      ", but scores has only " + std::to_string(scores.columns) + " classes");
      }
      if (graphs.num_parameters(n) > term.num_parameters) {
        refuse(n, "its graph needs " + std::to_string(graphs.num_parameters(n)) +
                      " arc scores, but there are " + std::to_string(term.num_parameters));
      }
    }
  }
}

}  // namespace asrloss
