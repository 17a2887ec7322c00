#include "criteria/stars.h"

#include <algorithm>
#include <cmath>

#include "criteria/alignments.h"

namespace asrloss::criteria {

std::vector<int32_t> distinct_tokens(const Acceptor& transcript) {
  std::vector<int32_t> tokens;
  for (const Arc& arc : transcript.arcs()) {
    if (arc.label != kFinal) tokens.push_back(arc.label);
  }
  return compact(tokens.data(), tokens.data() + tokens.size());
}

// A gap belongs to the arc that ends it, since it must leave out that arc's token.
Graph stc_graph(const Acceptor& transcript, int32_t blank, int32_t star) {
  const std::vector<int32_t> tokens = distinct_tokens(transcript);
  GraphBuilder builder;
  std::vector<std::vector<int32_t>> arrivals(transcript.num_states());
  arrivals[0].push_back(GraphBuilder::kStart);
  for (const Arc& arc : transcript.arcs()) {
    const bool ends = arc.label == kFinal;
    const auto rank = static_cast<int32_t>(
        std::lower_bound(tokens.begin(), tokens.end(), arc.label) - tokens.begin());
    const int32_t pause = builder.add_emitting(blank);
    const int32_t insertion = builder.add_emitting(ends ? star : star + 1 + rank);
    const int32_t next = ends ? GraphBuilder::kEnd : builder.add_emitting(arc.label);
    const auto leave = [&](int32_t node, double weight) {
      builder.add_arc(node, pause, {weight});
      builder.add_arc(node, insertion, {weight, 0});
      builder.add_arc(node, next, {weight}, ends ? kNone : arc.label);
    };
    leave(pause, 0);
    leave(insertion, 0);
    for (const int32_t node : arrivals[arc.source]) leave(node, arc.weight.constant);
    if (!ends) arrivals[arc.destination].push_back(next);
  }
  return builder.finish();
}

Graph otc_graph(const Acceptor& transcript, const OtcOptions& options) {
  const int32_t end = transcript.num_states();
  std::vector<bool> loops(end + 1, !options.marks_words);
  loops[end] = options.marks_words;
  std::vector<Arc> arcs;
  for (const Arc& arc : transcript.arcs()) {
    const bool is_word = options.marks_words ? arc.label == kAnyWord : arc.label != kFinal;
    if (is_word && std::isfinite(options.bypass_weight)) {
      arcs.push_back({arc.source,
                      arc.destination,
                      options.star,
                      {arc.weight.constant + options.bypass_weight}});
    }
    if (options.marks_words && (arc.label == kWordStart || arc.label == kFinal)) {
      const int32_t boundary = arc.label == kFinal ? end : arc.destination;
      arcs.push_back({arc.source, boundary, kEpsilon, arc.weight});
      loops[boundary] = true;
    } else if (arc.label != kAnyWord) {
      arcs.push_back(arc);
    }
  }
  if (options.marks_words) arcs.push_back({end, 0, kFinal, {}});
  // Even at a weight of -inf, so that every graph names the star and reports a NaN in it.
  for (int32_t state = 0; state <= end; ++state) {
    if (loops[state]) arcs.push_back({state, state, options.star, {options.self_loop_weight}});
  }
  return alignments({end + 1, std::move(arcs)}, options.blank, false, options.star);
}

}  // namespace asrloss::criteria
