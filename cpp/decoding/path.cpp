#include "decoding/path.h"

#include <stdexcept>

#include "fsa/floats.h"

namespace asrloss::decoding {
namespace {

bool is_usable(double value) { return value < -kImpossible; }

}  // namespace

bool Scores::read(int32_t frame, const std::vector<int32_t>& columns,
                  std::vector<double>& out) const {
  const char* row = data + frame * frame_stride;
  bool usable = true;
  for (size_t i = 0; i < columns.size(); ++i) {
    out[i] = load_float(row + columns[i] * column_stride, is_double);
    usable &= is_usable(out[i]);
  }
  return usable;
}

WeightedGraph::WeightedGraph(const Graph& layout, Range<double> parameters, Range<int32_t> marks)
    : graph(layout), weights(layout.num_arcs()), tokens(layout.tokens) {
  if (parameters.size() < graph.num_parameters ||
      (marks.size() > 0 && marks.size() < graph.num_parameters)) {
    throw std::invalid_argument("the graph has more parameters than were given");
  }
  for (size_t arc = 0; arc < weights.size(); ++arc) {
    const auto [constant, parameter] = graph.weights[arc];
    weights[arc] = constant + (parameter == kNone ? 0 : parameters.first[parameter]);
    has_nan |= !is_usable(weights[arc]);
    if (marks.size() > 0) tokens[arc] = parameter == kNone ? kNone : marks.first[parameter];
  }
}

}  // namespace asrloss::decoding
