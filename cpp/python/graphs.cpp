// Bindings for building graphs. Arrays are checked here, since they may come from a pickle.
#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>

#include "cpu/graph_batch.h"
#include "fsa/alignment_weights.h"
#include "fsa/graph_bytes.h"
#include "fsa/leak.h"
#include "fsa/topology.h"
#include "python/bindings.h"
#include "python/items.h"
#include "python/targets.h"

namespace asrloss::python {
namespace {

using cpu::GraphBatch;

// Spelling comes between steps, when the other threads sleep and are slow to wake.
constexpr size_t kWordsWorthThreads = 200;

// Lattices are kept as arrays: (source, destination, label) rows, their weights, and row splits.
py::tuple spell_all(const std::vector<std::vector<Word>>& transcripts, int32_t silence,
                    double silence_probability, int threads) {
  const auto count = static_cast<int64_t>(transcripts.size());
  size_t words = 0;
  for (const std::vector<Word>& transcript : transcripts) words += transcript.size();
  if (words < kWordsWorthThreads) threads = 1;
  const auto lattices = build_each<Acceptor>(kTarget, count, threads, [&](int64_t n) {
    return spell(transcripts[n], {silence, silence_probability});
  });
  Array<int64_t> splits(count + 1);
  int64_t* split = splits.mutable_data();
  split[0] = 0;
  for (int64_t n = 0; n < count; ++n) {
    split[n + 1] = split[n] + static_cast<int64_t>(lattices[n].arcs().size());
  }
  Array<int32_t> rows({split[count], int64_t{3}});
  Array<double> weights(split[count]);
  int32_t* row = rows.mutable_data();
  double* weight = weights.mutable_data();
  for (const Acceptor& lattice : lattices) {
    for (const Arc& arc : lattice.arcs()) {
      for (const int32_t value : {arc.source, arc.destination, arc.label}) *row++ = value;
      *weight++ = arc.weight.constant;
    }
  }
  return py::make_tuple(rows, weights, splits);
}

std::shared_ptr<GraphBatch> compile_lattices(const Topology& topology, const Array<int32_t>& rows,
                                             const Array<double>& weights,
                                             const Array<int64_t>& splits, const Acceptor* grammar,
                                             int threads) {
  const Lattices lattices(rows, weights, splits);
  return std::make_shared<GraphBatch>(
      build_each<AnyGraph>(kTarget, lattices.size(), threads,
                           [&](int64_t n) { return topology.numerator(lattices[n], grammar); }));
}

// `topology` may be null, and then any id will do that fits an arc.
void check_tokens(const Topology* topology, const Array<int64_t>& ids, const Array<int64_t>& splits,
                  bool has_final_arcs) {
  check_splits(splits, ids.size());
  const int64_t* split = splits.data();
  build_each<char>(kTarget, splits.size() - 1, 1, [&](int64_t n) {
    for (const int64_t id : Range<int64_t>{ids.data() + split[n], ids.data() + split[n + 1]}) {
      if (has_final_arcs && id == kFinal) continue;
      if (topology != nullptr) {
        topology->check_token(id);
      } else if (id < 0 || id > std::numeric_limits<int32_t>::max()) {
        throw std::invalid_argument("label " + std::to_string(id) + " is not a token id");
      }
    }
    return char{};
  });
}

// `ids` is as `read_labels` gives it.
std::shared_ptr<GraphBatch> compile_tokens(const Topology& topology, const py::bytes& ids,
                                           py::handle target_lengths, py::handle lm, int threads) {
  const auto* grammar = lm.is_none() ? nullptr : lm.cast<const Acceptor*>();
  const std::string_view bytes = ids;
  const Items lengths(target_lengths);
  const int64_t count = lengths.size();
  std::vector<int64_t> splits(count + 1);
  for (int64_t n = 0; n < count; ++n)
    splits[n + 1] = splits[n] + static_cast<int32_t>(lengths.integer(n));
  const auto total = static_cast<int64_t>(bytes.size() / sizeof(int64_t));
  algorithms::check_splits(splits.data(), count + 1, total);
  const bool are_chains = topology.gives_chains(grammar);
  const auto build = [&](int64_t n) -> AnyGraph {
    std::vector<int32_t> labels;
    labels.reserve(splits[n + 1] - splits[n] + 1);  // a chain adds the blank
    for (int64_t i = splits[n]; i < splits[n + 1]; ++i) {
      int64_t token = 0;
      std::memcpy(&token, bytes.data() + i * sizeof(token), sizeof(token));
      topology.check_token(token);
      labels.push_back(static_cast<int32_t>(token));
    }
    if (are_chains) return CtcChain::of(std::move(labels), topology.blank);
    return topology.numerator(Acceptor::linear(labels), grammar);
  };
  // Chains take less time than waking a thread, or than getting the GIL back from another.
  return std::make_shared<GraphBatch>(are_chains
                                          ? build_all<AnyGraph>(kTarget, count, 1, build)
                                          : build_each<AnyGraph>(kTarget, count, threads, build));
}

py::bytes graphs_to_bytes(const GraphBatch& graphs) {
  if (graphs.is_shared()) throw std::invalid_argument("each utterance needs its own graph");
  std::string bytes;
  for (int64_t n = 0; n < graphs.size(); ++n) write_graph(graphs[n], bytes);
  return bytes;
}

std::shared_ptr<GraphBatch> graphs_from_bytes(const py::bytes& bytes) {
  return std::make_shared<GraphBatch>(read_all_graphs(bytes));
}

// All that a grammar is, for a digest.
py::bytes grammar_to_bytes(const Acceptor& grammar) {
  std::string bytes = std::to_string(grammar.num_states()) + ":";
  for (const Arc& arc : grammar.arcs()) {
    const std::array fields{arc.source, arc.destination, arc.label, arc.weight.parameter};
    bytes.append(reinterpret_cast<const char*>(fields.data()), sizeof(fields));
    bytes.append(reinterpret_cast<const char*>(&arc.weight.constant), sizeof(double));
  }
  return bytes;
}

std::shared_ptr<GraphBatch> lay_out_fsas(const Array<int32_t>& rows, const Array<int64_t>& splits,
                                         const std::vector<int32_t>& num_states,
                                         int32_t label_offset, bool shared, int threads) {
  check_splits(splits, rows.size() / 3);
  const int64_t count = splits.size() - 1;
  if (static_cast<int64_t>(num_states.size()) != count || (shared && count != 1)) {
    throw std::invalid_argument("the number of graphs does not match their arcs");
  }
  const int64_t* split = splits.data();
  auto graphs = build_each<AnyGraph>("graphs, graph ", count, threads, [&](int64_t n) {
    return lay_out(Acceptor::from_k2({rows.data() + 3 * split[n], rows.data() + 3 * split[n + 1]},
                                     num_states[n], label_offset, label_offset > 0,
                                     static_cast<int32_t>(split[n])));
  });
  if (shared) return std::make_shared<GraphBatch>(std::get<Graph>(std::move(graphs[0])));
  return std::make_shared<GraphBatch>(std::move(graphs));
}

Topology make_topology(Topology::Kind kind, const std::vector<int32_t>& tokens, int32_t blank,
                       int32_t num_replabels, int32_t garbage, int32_t num_columns, bool biphones) {
  Topology topology{kind, {}, blank, {num_replabels, garbage}, num_columns, biphones, tokens};
  for (size_t rank = 0; rank < tokens.size(); ++rank) {
    if (tokens[rank] < static_cast<int64_t>(topology.ranks.size())) {
      throw std::invalid_argument("token ids must rise, from 0 or more");
    }
    topology.ranks.resize(tokens[rank], kNone);
    topology.ranks.push_back(static_cast<int32_t>(rank));
  }
  return topology;
}

// The same grammar with `scores` for its parameters, and backing off over its epsilon arcs.
Acceptor backing_off(const Acceptor& grammar, const Array<double>& scores) {
  std::vector<Arc> arcs = grammar.arcs();
  for (Arc& arc : arcs) {
    if (arc.label == kEpsilon) arc.label = kBackOff;
    arc.weight = {scores.at(arc.weight.parameter)};
  }
  return {grammar.num_states(), std::move(arcs)};
}

// Applies `rewrite(graph, n)` to each graph of a batch that is not shared.
template <class Rewrite>
std::shared_ptr<GraphBatch> rewrite_each(const GraphBatch& graphs, int threads,
                                         const Rewrite& rewrite) {
  if (graphs.is_shared()) throw std::invalid_argument("each utterance needs its own graph");
  return std::make_shared<GraphBatch>(
      build_each<AnyGraph>(kTarget, graphs.size(), threads, [&](int64_t n) {
        const auto* chain = std::get_if<CtcChain>(&graphs[n]);
        return chain != nullptr ? rewrite(chain->to_graph(), n)
                                : rewrite(std::get<Graph>(graphs[n]), n);
      }));
}

// The graphs, and the steps that each takes for a frame.
std::pair<std::shared_ptr<GraphBatch>, std::vector<int32_t>> penalize_delay(
    const GraphBatch& graphs, double penalty, const std::vector<int64_t>& frames, int32_t clock,
    int threads) {
  std::vector<int32_t> steps(graphs.size());
  auto batch = rewrite_each(graphs, threads, [&](Graph graph, int64_t n) {
    DelayedGraph delayed = with_delay_penalty(std::move(graph), penalty, frames.at(n), clock);
    steps[n] = delayed.steps;
    return std::move(delayed.graph);
  });
  return {std::move(batch), std::move(steps)};
}

std::shared_ptr<GraphBatch> weigh_columns(const GraphBatch& graphs, int threads) {
  return rewrite_each(graphs, threads, [](Graph graph, int64_t) {
    return with_column_parameters(std::move(graph));
  });
}

// Graph n reads sequence `sequences[n]`, of `count`. Gives the graphs renumbered, and a row for
// each sequence with the columns that it must then have, padded with 0.
py::tuple narrow_columns(const GraphBatch& graphs, const std::vector<int64_t>& sequences,
                         int64_t count) {
  if (graphs.is_shared()) throw std::invalid_argument("each utterance needs its own graph");
  std::vector<std::vector<int32_t>> read(count);
  for (int64_t n = 0; n < graphs.size(); ++n) {
    std::vector<int32_t>& its = read.at(sequences.at(n));
    its.insert(its.end(), graphs.columns(n).begin(), graphs.columns(n).end());
  }
  int64_t width = 1;
  for (std::vector<int32_t>& its : read) {
    its = compact(its.data(), its.data() + its.size());
    width = std::max(width, static_cast<int64_t>(its.size()));
  }
  Array<int64_t> table({count, width});
  for (int64_t i = 0; i < count; ++i) {
    int64_t* row = table.mutable_data() + i * width;
    std::fill(std::copy(read[i].begin(), read[i].end(), row), row + width, 0);
  }
  std::vector<AnyGraph> narrowed;
  for (int64_t n = 0; n < graphs.size(); ++n) {
    const std::vector<int32_t>& its = read[sequences[n]];
    const auto renumber = [&](auto& graph) {
      for (int32_t& column : graph.columns) {
        const auto place = std::lower_bound(its.begin(), its.end(), column);
        column = static_cast<int32_t>(place - its.begin());
      }
    };
    std::visit(renumber, narrowed.emplace_back(graphs[n]));
  }
  return py::make_tuple(std::make_shared<GraphBatch>(std::move(narrowed)), table);
}

std::shared_ptr<GraphBatch> make_leaky(const GraphBatch& graphs, const Array<double>& parameters,
                                       double coefficient, bool open_ends) {
  if (!graphs.is_shared()) throw std::invalid_argument("only a shared graph can leak");
  const Range<double> values{parameters.data(), parameters.data() + parameters.size()};
  const py::gil_scoped_release release;
  return std::make_shared<GraphBatch>(
      with_leak(std::get<Graph>(graphs[0]), values, {coefficient, open_ends}));
}

}  // namespace

void bind_graphs(py::module_& module) {
  py::class_<GraphBatch, std::shared_ptr<GraphBatch>>(module, "GraphBatch")
      .def_static("from_fsas", lay_out_fsas)
      .def_static("from_bytes", graphs_from_bytes)
      .def("to_bytes", graphs_to_bytes)
      .def("is_shared", &GraphBatch::is_shared)
      .def("with_delay_penalty", penalize_delay)
      .def("with_class_parameters", weigh_columns)
      .def("with_few_classes", narrow_columns)
      .def("with_leak", make_leaky);
  py::class_<Acceptor>(module, "Grammar")
      .def(py::init([](const Array<int32_t>& rows, int32_t num_states, bool zero_is_epsilon,
                       int32_t label_offset) {
        return Acceptor::from_k2({rows.data(), rows.data() + rows.size()}, num_states, label_offset,
                                 zero_is_epsilon, 0);
      }))
      .def("to_bytes", grammar_to_bytes)
      .def("backing_off", backing_off);
  py::enum_<Topology::Kind>(module, "TopologyKind")
      .value("standard", Topology::Kind::kStandard)
      .value("modified", Topology::Kind::kModified)
      .value("selfless", Topology::Kind::kSelfless)
      .value("minimal", Topology::Kind::kMinimal)
      .value("chain", Topology::Kind::kChain)
      .value("asg", Topology::Kind::kAsg);
  py::class_<Topology>(module, "Topology")
      .def(py::init(&make_topology))
      .def("compile_tokens", compile_tokens)
      .def("compile_lattices", compile_lattices)
      .def(
          "denominator",
          [](const Topology& topology, const Acceptor* grammar) {
            return std::make_shared<GraphBatch>(topology.denominator(grammar));
          },
          py::call_guard<py::gil_scoped_release>())
      .def("transitions", [](const Topology& topology) {
        if (topology.kind != Topology::Kind::kAsg || topology.num_columns < 1) {
          throw std::invalid_argument("only ASG has a matrix of transitions");
        }
        return std::make_shared<GraphBatch>(topology);
      });
  module.attr("GRAPH_FORMAT") = kGraphFormat;
  module.def("check_tokens", check_tokens);
  module.def("spell", spell_all);
}

}  // namespace asrloss::python
