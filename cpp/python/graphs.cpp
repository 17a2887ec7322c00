// Bindings for building graphs. Arrays are checked here, since they may come from a pickle.
#include <stdexcept>
#include <string>

#include "cpu/graph_batch.h"
#include "cpu/parallel.h"
#include "fsa/topology.h"
#include "python/bindings.h"

namespace asrloss::python {
namespace {

using cpu::GraphBatch;

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// Builds one result per utterance without the GIL, naming the utterance in any complaint.
template <class Result, class Build>
std::vector<Result> build_each(const char* what, int64_t count, int threads, const Build& build) {
  const py::gil_scoped_release release;
  std::vector<Result> results(count);
  cpu::parallel_for(count, threads, [&](int64_t n) {
    try {
      results[n] = build(n);
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(what + std::to_string(n) + ": " + error.what());
    }
  });
  return results;
}

constexpr const char* kTarget = "targets, utterance ";

void check_splits(const Array<int64_t>& splits, int64_t size) {
  const int64_t* first = splits.data();
  const int64_t* last = first + splits.size();
  if (first == last || *first != 0 || *(last - 1) != size || !std::is_sorted(first, last)) {
    throw std::invalid_argument("the row splits do not match the data");
  }
}

// Lattices are kept as arrays: (source, destination, label) rows, their weights, and row splits.
py::tuple spell_all(const std::vector<std::vector<Word>>& transcripts, int32_t silence,
                    double silence_probability, int threads) {
  const auto count = static_cast<int64_t>(transcripts.size());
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
  if (rows.size() != 3 * weights.size())
    throw std::invalid_argument("arcs and weights differ in size");
  check_splits(splits, weights.size());
  const int64_t* split = splits.data();
  return std::make_shared<GraphBatch>(
      build_each<AnyGraph>(kTarget, splits.size() - 1, threads, [&](int64_t n) {
        std::vector<Arc> arcs;
        arcs.reserve(split[n + 1] - split[n]);
        for (int64_t i = split[n]; i < split[n + 1]; ++i) {
          const int32_t* row = rows.data() + 3 * i;
          if (row[2] != kFinal) topology.check_token(row[2]);
          arcs.push_back({row[0], row[1], row[2], {weights.data()[i]}});
        }
        // Every state has an arc, and they are sorted, so the last one belongs to the last state.
        const auto most = static_cast<int32_t>(arcs.size());
        const int32_t num_states = arcs.empty() ? 1 : std::clamp(arcs.back().source, 0, most) + 1;
        const Acceptor lattice(num_states, std::move(arcs));
        if (!lattice.is_top_sorted()) throw std::invalid_argument("its lattice has a cycle");
        return topology.numerator(lattice, grammar);
      }));
}

std::shared_ptr<GraphBatch> compile_tokens(const Topology& topology, const Array<int64_t>& tokens,
                                           const Array<int64_t>& splits, const Acceptor* grammar,
                                           int threads) {
  check_splits(splits, tokens.size());
  const int64_t* split = splits.data();
  return std::make_shared<GraphBatch>(
      build_each<AnyGraph>(kTarget, splits.size() - 1, threads, [&](int64_t n) {
        std::vector<int32_t> labels(split[n + 1] - split[n]);
        for (size_t i = 0; i < labels.size(); ++i) {
          const int64_t token = tokens.data()[split[n] + i];
          topology.check_token(token);
          labels[i] = static_cast<int32_t>(token);
        }
        return topology.numerator(Acceptor::linear(labels), grammar);
      }));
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
                       int32_t num_replabels, int32_t garbage, int32_t num_columns) {
  Topology topology{kind, {}, blank, {num_replabels, garbage}, num_columns};
  for (size_t rank = 0; rank < tokens.size(); ++rank) {
    if (tokens[rank] < static_cast<int64_t>(topology.ranks.size())) {
      throw std::invalid_argument("token ids must rise, from 0 or more");
    }
    topology.ranks.resize(tokens[rank], kNone);
    topology.ranks.push_back(static_cast<int32_t>(rank));
  }
  return topology;
}

}  // namespace

void bind_graphs(py::module_& module) {
  py::class_<GraphBatch, std::shared_ptr<GraphBatch>>(module, "GraphBatch")
      .def_static("from_fsas", lay_out_fsas);
  py::class_<Acceptor>(module, "Grammar")
      .def(py::init([](const Array<int32_t>& rows, int32_t num_states, bool zero_is_epsilon) {
        return Acceptor::from_k2({rows.data(), rows.data() + rows.size()}, num_states, 0,
                                 zero_is_epsilon, 0);
      }));
  py::enum_<Topology::Kind>(module, "TopologyKind")
      .value("standard", Topology::Kind::kStandard)
      .value("modified", Topology::Kind::kModified)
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
          py::call_guard<py::gil_scoped_release>());
  module.def("spell", spell_all);
}

}  // namespace asrloss::python
